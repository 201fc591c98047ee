"""Chooses between the CPU and an accelerator for a batch of runs.

The choice follows from estimates and not from timings, so it is the same on every invocation.
"""

import contextlib
import math
from typing import NamedTuple, Self

import jax

from jaxrisk.algorithms.learner import Learner
from jaxrisk.core import devices
from jaxrisk.core.concurrency import get_cpu_count
from jaxrisk.core.devices import DeviceProfile
from jaxrisk.envs.protocol import Problem

ACCELERATOR_STARTUP_SECONDS = 10.0
"""An allowance for an accelerator's longer compilation and its transfers."""
ROLLOUT_SLOWDOWN = 50
"""How many times longer one rollout takes on an accelerator than on a CPU core."""
CONCURRENT_ROLLOUTS = 13_000
"""The number of rollouts up to which more of them take an accelerator no longer."""


class Workload(NamedTuple):
    """A batch of runs of one compiled program.

    Attributes:
      run_count: The approximate number of runs.
      run_bytes: An upper estimate of the memory of one run.
      run_transitions: The number of transitions of one run.
      run_seconds: An estimate of one run's time on a CPU core.
      rollout_count: The number of rollouts that one run simulates in parallel.
      interleaved_run_count: The number of runs that a CPU core should train together.
      reads_model: Whether the learner computes from the model instead of simulating.
      needs_float64: Whether the runs are in double precision.
    """

    run_count: int
    run_bytes: int
    run_transitions: int
    run_seconds: float
    rollout_count: int
    interleaved_run_count: int
    reads_model: bool
    needs_float64: bool

    @classmethod
    def from_learner(
        cls, learner: Learner, problem: Problem, iterations: int, run_count: int
    ) -> Self:
        """Describe `run_count` runs of a resolved `learner`."""
        return cls(
            run_count,
            learner.estimate_run_bytes(problem),
            learner.count_transitions(iterations),
            learner.estimate_iteration_seconds(problem) * iterations,
            learner.count_parallel_rollouts(problem),
            learner.count_interleaved_runs(problem),
            not learner.model_free,
            needs_float64(learner),
        )

    def count_concurrent_runs(self, accelerator: DeviceProfile) -> int:
        """Return how many runs take `accelerator` no longer than a single one does."""
        return len(accelerator.devices) * max(1, CONCURRENT_ROLLOUTS // self.rollout_count)


class Placement(NamedTuple):
    """The devices that train a workload, and a clause that says why."""

    profile: DeviceProfile
    reason: str

    def activate(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which the first of the devices is JAX's default."""
        return jax.default_device(self.profile.devices[0])


def choose_placement(workload: Workload) -> Placement:
    """Return the platform on which `workload` is expected to finish first."""
    host = devices.find_host()
    accelerator = devices.find_accelerator()
    if host is None:
        assert accelerator is not None
        return Placement(accelerator, "JAX_PLATFORMS excludes the CPU")
    if accelerator is None:
        return Placement(host, "JAX found no accelerator")
    if workload.needs_float64 and not accelerator.has_float64:
        return Placement(host, f"the {accelerator.name} has no float64")
    host_seconds = workload.run_seconds * math.ceil(workload.run_count / get_cpu_count())
    rollout_seconds = workload.run_seconds / min(workload.rollout_count, CONCURRENT_ROLLOUTS)
    load = max(1, workload.run_count / workload.count_concurrent_runs(accelerator))
    if host_seconds <= ACCELERATOR_STARTUP_SECONDS + ROLLOUT_SLOWDOWN * rollout_seconds * load:
        return Placement(host, f"the work is too small to gain from the {accelerator.name}")
    return Placement(accelerator, "the work is large enough")


def needs_float64(learner: Learner) -> bool:
    """Return whether runs of `learner` are in double precision."""
    return not learner.model_free or jax.config.values["jax_enable_x64"]
