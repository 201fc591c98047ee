"""Tests of in-memory sweeps: their axes, their results and their validation."""

import dataclasses

import jax
import numpy as np
import pytest
import xarray as xr
from example_models import make_random_mdp
from jax_helpers import make_gpu_profile

import jaxrisk
from jaxrisk.core import devices
from jaxrisk.runner import trainer
from jaxrisk.runner.blocks import BlockLayout
from jaxrisk.sweeps import run_evaluator
from jaxrisk.sweeps.config import build_grid
from jaxrisk.sweeps.summary import build_summary

LEARNER = jaxrisk.configure(jaxrisk.spsa(3), {"gradient.rollout_length": 32})
TRANSITIONS = LEARNER.gradient.count_transitions(4)


def test_sweep_cells_match_train(monkeypatch):
    # This layout gives two run ranges, whose blocks loop over two batches.
    monkeypatch.setattr(
        BlockLayout, "from_workload", lambda _, placement: BlockLayout(2, 2, 1, placement)
    )
    monkeypatch.setattr(run_evaluator, "MIN_COMPILED_WORK", 0)
    problems = [make_random_mdp(0, max_outcomes=20), make_random_mdp(1)]
    axes = {"risk.max_variance": [0.5, 9, 2], "problem.discount": [0.5, 0.9]}
    progress_calls = []
    results = jaxrisk.sweep(
        LEARNER,
        problems,
        seeds=3,
        settings=axes,
        transitions=TRANSITIONS,
        progress=lambda *counts: progress_calls.append(counts),
    )
    dimensions = ("problem", *axes, "seed")
    total_transitions = 36 * TRANSITIONS
    assert results["mean"].dims == dimensions
    assert progress_calls[0] == (0, total_transitions)
    assert progress_calls[-1] == (total_transitions, total_transitions)
    for labels in [(0, 0.5, 0.5, 0), (0, 9, 0.9, 1), (1, 2, 0.9, 2)]:
        problem_index, bound, discount, seed = labels
        run = results.sel(dict(zip(dimensions, labels, strict=True)))
        problem = problems[problem_index].with_discount(discount)
        learner = jaxrisk.configure(LEARNER, {"risk.max_variance": bound})
        state, history = jaxrisk.train(learner, problem, jax.random.key(seed), TRANSITIONS)
        np.testing.assert_allclose(run["policy"], state.params, atol=1e-3)
        np.testing.assert_allclose(run["history_variance"], history.variance, rtol=1e-3)
        expected = jaxrisk.evaluate(problem, jaxrisk.probabilities_of(problem, run["policy"]))
        assert (run["mean"], run["variance"]) == pytest.approx(expected, rel=1e-12)
        assert run["feasible"] == (expected.variance <= bound)


def test_sweep_batched_accelerator_evaluation_matches_evaluate(monkeypatch):
    monkeypatch.setattr(devices, "find_accelerator", make_gpu_profile)
    monkeypatch.setattr(devices, "find_host", lambda: None)
    monkeypatch.setattr(run_evaluator, "MIN_COMPILED_WORK", 0)
    problem = jaxrisk.load("garnet", states=600).problem
    results = jaxrisk.sweep(LEARNER, problem, seeds=3, transitions=TRANSITIONS)
    probabilities = jaxrisk.probabilities_of(problem, results["policy"].values)
    expected = jaxrisk.evaluate(problem, probabilities)
    np.testing.assert_allclose([results["mean"], results["variance"]], expected, rtol=1e-9)
    assert results.attrs["device"] == "simulated GPU"
    assert results.attrs["backend"].endswith("because JAX_PLATFORMS excludes the CPU")


def test_sweep_traces_once_for_different_values_and_models(monkeypatch):
    traced_calls = []
    original_function = trainer.run_iterations

    def record_call(*arguments):
        traced_calls.append(None)
        return original_function(*arguments)

    monkeypatch.setattr(trainer, "run_iterations", record_call)
    for seed, size in enumerate([1, 0.5]):
        jaxrisk.sweep(
            jaxrisk.configure(LEARNER, {"gradient.size": size}),
            jaxrisk.load("garnet", seed=seed, discount=size / 2).problem,
            seeds=2,
            settings={"actor.step.scale": [size, 0.1]},
            transitions=TRANSITIONS,
        )
    assert len(traced_calls) == 1


def test_sweep_pads_groups_of_different_shapes_into_one_dataset():
    gamble = jaxrisk.load("gamble")
    problems = {"small": gamble, "wide": make_random_mdp(0)}
    linked = {"gradient.rollout_length": [32, 16], "actor.step.scale": [0.1, 0.4]}
    results = jaxrisk.sweep(
        LEARNER, problems, seeds=2, settings={"pair": linked}, transitions=TRANSITIONS
    )
    assert results["policy"].dims == ("problem", "pair", "seed", "parameter")
    run = results.sel(problem="small", pair=1, seed=1)
    learner = jaxrisk.configure(LEARNER, {name: values[1] for name, values in linked.items()})
    state, history = jaxrisk.train(learner, gamble.problem, jax.random.key(1), TRANSITIONS)
    np.testing.assert_allclose(run["policy"][:4], state.params.ravel(), atol=1e-4)
    np.testing.assert_allclose(run["history_mean"], history.mean, rtol=1e-4)
    assert run["policy"][4:].isnull().all()
    assert run["actor.step.scale"] == 0.4
    assert run["transitions"][-1] == learner.gradient.count_transitions(8)
    assert results["transitions"].sel(problem="wide", pair=0).count() == 4


def test_sweep_counts_diverged_runs_without_affecting_others():
    gamble = jaxrisk.load("gamble", discount=0.9).problem
    nan_gamble = dataclasses.replace(gamble, reward=gamble.reward * np.nan)
    expected = jaxrisk.sweep(LEARNER, [gamble, gamble, gamble], seeds=4, transitions=TRANSITIONS)
    actual = jaxrisk.sweep(LEARNER, [gamble, nan_gamble, gamble], seeds=4, transitions=TRANSITIONS)
    xr.testing.assert_equal(actual.sel(problem=[0, 2]), expected.sel(problem=[0, 2]))
    summary = build_summary(actual)
    assert summary["diverged"].tolist() == [0, 4, 0]
    assert summary["runs"].tolist() == [4, 4, 4]
    assert not summary["keeps_limit"][1]


def test_sobol_stratifies_linear_and_log_ranges():
    axis = jaxrisk.sobol(16, log={"a": (1e-4, 1)}, linear={"b": (2, 6)})
    for values, endpoints in [(np.log10(axis["a"]), (-4, 0)), (axis["b"], (2, 6))]:
        counts, _ = np.histogram(values, 16, endpoints)
        assert (counts == 1).all()


def test_build_grid_validates_linked_settings_jointly():
    config = {
        "problem.name": "gamble",
        "linked.actor.step.exponent": [0.75, 0.85],
        "linked.multiplier.step.exponent": [0.8, 0.9],
    }
    assert build_grid(config).shape == (2,)
    with pytest.raises(jaxrisk.InputError, match="shrink faster"):
        build_grid(config | {"linked.multiplier.step.exponent": [0.9, 0.8]})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"settings": {"gradient.directions": [1, 2.5]}}, "valid integer"),
        ({"settings": {"x": {"gradient.size": [1, 2], "actor.reach": [1]}}}, "same length"),
        ({"settings": {"x": {"gradient.size": [1]}, "gradient.size": [2]}}, "swept twice"),
        ({"settings": {"x": {"gradient.size": [1]}, "gradient.size": 2}}, "is also swept"),
        ({"settings": {"problem.states": [3, 4]}}, "settings cannot contain problem.states"),
        ({"settings": {"gradient.size": [1, -1]}}, "gradient.size should be greater than 0"),
        ({"settings": {"actor.memory": [None, 0.5]}}, "must be numbers; got None"),
        ({"settings": {"gradient.size": [1, 1.0]}}, "distinct"),
        ({"settings": {"actor.step.exponent": [0.75, 0.9]}}, "shrink faster"),
        ({"settings": {"problem.discount": [0.9, 1]}}, "never ends"),
        ({"settings": {"discount": [0.9]}}, "did you mean 'problem.discount'"),
        ({"seeds": 0}, "seeds should be greater"),
        ({"seeds": 2**24, "settings": {"gradient.size": [1, 2]}}, "exceeds the limit"),
        ({"transitions": 10}, "one iteration"),
    ],
)
def test_sweep_rejects_invalid_arguments(arguments, message):
    with pytest.raises(jaxrisk.InputError, match=message):
        jaxrisk.sweep(LEARNER, jaxrisk.load("garnet").problem, **{"seeds": 1} | arguments)
