"""Tests of the choice of a device, with the profile of a simulated GPU."""

import math
from unittest import mock

import jax
import pytest
from jax_helpers import make_gpu_profile

import jaxrisk
from jaxrisk.algorithms.registry import make_algorithm
from jaxrisk.algorithms.training import plan_run
from jaxrisk.core import devices
from jaxrisk.core.concurrency import map_in_threads
from jaxrisk.runner import blocks, placement
from jaxrisk.runner.blocks import BlockLayout
from jaxrisk.runner.placement import Workload, choose_placement
from jaxrisk.runner.trainer import Trainer
from jaxrisk.solvers import budget

GARNET = jaxrisk.load("garnet", states=64).problem


@pytest.fixture(autouse=True)
def simulate_machine(monkeypatch):
    """Simulate 16 cores and a GPU."""
    monkeypatch.setattr(devices, "find_accelerator", make_gpu_profile)
    monkeypatch.setattr(placement, "get_cpu_count", lambda: 16)
    monkeypatch.setattr(blocks, "get_cpu_count", lambda: 16)


def describe_runs(name, run_count, problem=GARNET):
    learner, iterations = plan_run(make_algorithm(name).on(problem), problem, 4_000_000)
    return Workload.from_learner(learner, problem, iterations, run_count)


def choose_default_budget(problem, name):
    options = budget.SearchOptions(name, None, None, 0, None)
    objective = jaxrisk.VarianceLimit(1.0)
    return budget.choose_budget(problem, objective, options, lambda: jax.random.key(0))


@pytest.mark.parametrize("name", ["spsa", "score", "exact"])
def test_only_large_sweep_is_placed_on_gpu(name):
    small = choose_placement(describe_runs(name, 64))
    assert small.profile.is_cpu
    assert small.reason == "the work is too small to gain from the simulated GPU"
    assert not choose_placement(describe_runs(name, 16_384)).profile.is_cpu


def test_float64_work_avoids_accelerator_without_float64(monkeypatch):
    profile = make_gpu_profile(platform="tpu", name="TPU")
    monkeypatch.setattr(devices, "find_accelerator", lambda: profile)
    assert choose_placement(describe_runs("exact", 16_384)).reason == "the TPU has no float64"
    assert choose_placement(describe_runs("spsa", 16_384)).profile is profile


def test_accelerator_is_used_if_cpu_is_excluded(monkeypatch):
    monkeypatch.setattr(devices, "find_host", lambda: None)
    assert not choose_placement(describe_runs("spsa", 1)).profile.is_cpu


def test_default_search_uses_cpu_unless_gpu_is_faster_and_then_fills_gpu(monkeypatch):
    for name in (None, "score"):
        assert choose_default_budget(GARNET, name).placement.profile.is_cpu
    monkeypatch.setattr(placement, "ROLLOUT_SLOWDOWN", 0)
    monkeypatch.setattr(placement, "ACCELERATOR_STARTUP_SECONDS", 0)
    search_budget = choose_default_budget(GARNET, "score")
    assert not search_budget.placement.profile.is_cpu
    assert search_budget.seed_count == budget.MAX_ACCELERATOR_SEEDS


def test_layout_uses_fewer_threads_if_runs_do_not_fit_on_every_core():
    workload = describe_runs("spsa", 64)._replace(run_bytes=2**30)
    host = placement.Placement(make_gpu_profile(platform="cpu", memory_bytes=6 * 2**30), "")
    assert BlockLayout.from_workload(workload, host).thread_count == 3


def test_threads_inherit_default_device():
    device = jax.local_devices(backend="cpu")[0]
    with jax.default_device(device):
        assert map_in_threads(lambda _: devices.get_default_device(), [0]) == [device]


def test_solve_on_gpu_has_bounded_host_transfers_and_records_backend(monkeypatch):
    monkeypatch.setattr(placement, "ACCELERATOR_STARTUP_SECONDS", -math.inf)
    counts = set()
    for transitions in (200_000, 2_000_000):
        with (
            mock.patch.object(jax, "device_get", wraps=jax.device_get) as to_host,
            mock.patch.object(
                Trainer, "_put", autospec=True, side_effect=Trainer._put
            ) as to_device,
        ):
            model = jaxrisk.load("gamble")
            solution = jaxrisk.solve(model, max_variance=2, seeds=24, transitions=transitions)
        counts.add((to_host.call_count, to_device.call_count))
    assert solution.feasible
    assert solution.mean == pytest.approx(1.438447, abs=0.01)
    assert solution.stats.backend.endswith("on simulated GPU, because the work is large enough")
    # There is at most one transfer each way for each of the 20 stages, however long they are.
    assert counts == {(22, 23)}
