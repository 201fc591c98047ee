"""Selects among learned policies by racing them on new simulations. It never reads a model."""

import functools
from collections.abc import Sequence

import jax
import numpy as np

from jaxrisk.core.concurrency import map_in_threads
from jaxrisk.core.errors import InputError
from jaxrisk.evaluation.episode_batches import NON_TERMINATING_MESSAGE
from jaxrisk.evaluation.sampling import MonteCarloSample
from jaxrisk.objectives import Objective, Statistics
from jaxrisk.policies.spec import PolicySpec
from jaxrisk.runner.batching import stack_runs

MIN_SURVIVORS = 2
FEASIBILITY_Z = 3.2
"""The standard errors by which a candidate must be feasible. Two would be too few: the best of many
estimates is biased upward, and the winner must still pass an independent evaluation."""
MAX_SAMPLE_FRACTION = 0.25
"""The largest sample of a candidate, as a fraction of the final evaluation's sample."""


def select_by_racing(
    specs: Sequence[PolicySpec], objective: Objective, key: jax.Array, final_transitions: float
) -> tuple[int, int]:
    """Select the best candidate that is shown to be feasible, or else the least infeasible one.

    Each round doubles the sample of the candidates that could still win. The leaders (the best
    candidates that appear feasible) are resampled too, since a small sample can miss a rare loss.

    Args:
      key: Shared by all candidates, which gives them common random numbers.
      final_transitions: The size of the final evaluation that will follow.

    Returns:
      The winner's index, and the number of transitions simulated.
    """
    samples = map_in_threads(
        lambda spec: MonteCarloSample(spec, key, objective.augments_state), specs
    )
    final_batches = min(sample.count_batches_within(final_transitions) for sample in samples)
    max_batches = int(MAX_SAMPLE_FRACTION * final_batches)
    batches = max(1, max_batches // 32)  # About five doublings reach `max_batches`.
    active = np.arange(len(samples))
    intervals: dict[int, tuple[Statistics, ...]] = {}

    def update_interval(batches: int, index: int) -> None:
        intervals[index] = (
            samples[index].ensure_batches(batches).estimate_statistics(objective, FEASIBILITY_Z)[:3]
        )

    while len(active):
        map_in_threads(functools.partial(update_interval, batches), active)
        estimates, *interval_bounds = stack_runs([intervals[index] for index in sorted(intervals)])
        min_excess, max_excess = np.sort(
            list(map(objective.compute_max_excess, interval_bounds)), axis=0
        )
        values = objective.compute_value(estimates)
        is_feasible = (max_excess <= 0) & ~np.isnan(values)
        leaders = np.flatnonzero(is_feasible)[np.argsort(-values[is_feasible])]
        best_value = values[leaders[0]] if len(leaders) else -np.inf
        could_win = ~is_feasible & (min_excess <= 0) & (values > best_value)
        challengers = np.flatnonzero(could_win)[np.argsort(max_excess[could_win])]
        if not len(leaders):
            leaders = np.argsort(max_excess)
        if batches < max_batches:
            batches = min(2 * batches, max_batches)
            # Halving the number of candidates keeps the cost of each round constant.
            capacity = max(MIN_SURVIVORS, max_batches // batches)
            active = np.union1d(leaders[:capacity], challengers[: 2 * capacity])
        else:
            # A leader that was eliminated early needs as large a sample as the others.
            active = np.array(
                [index for index in leaders[:1] if samples[index].batch_count < batches]
            )
    if np.isnan(values).all():
        raise InputError(samples[0].failure_message or NON_TERMINATING_MESSAGE)
    return int(leaders[0]), sum(sample.transitions for sample in samples)
