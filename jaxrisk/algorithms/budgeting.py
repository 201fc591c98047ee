"""Derives an `Algorithm`'s unset sizes and durations from its budget and the problem's size.

The discount is not an input, since it may be traced. It sets the restart probability and the
averaging windows of the estimators instead.
"""

from typing import Any

from jaxrisk.algorithms.learner import Learner, count_iterations
from jaxrisk.algorithms.quantile_tracker import QuantileTracker
from jaxrisk.envs.protocol import Problem
from jaxrisk.estimators.base import Estimator, RolloutEstimator
from jaxrisk.rollout import DEFAULT_ROLLOUT_LENGTH

UNPLANNED_ITERATIONS = 1000
"""The length that is assumed for a run whose budget is unknown."""
MIN_ITERATIONS = 500
"""Rollouts grow with the problem's size only while the run keeps about this many iterations."""
MAX_ROLLOUT_LENGTH = 2**15
"""Bounds the memory of a rollout."""
LENGTH_MULTIPLE = 256
"""Lengths are multiples of this, so that the CPU back end can split them into equal chunks."""
WARM_UP_FRACTION = 0.25
"""The fraction of a run over which the constraints are phased in."""
MAX_WARM_UP = 250.0
"""After more iterations than this, the policy would be too deterministic to follow a multiplier."""
THRESHOLD_WARM_UP_FRACTION = 0.08
"""The fraction of a run over which the threshold moves from the median to the tail."""


def choose_rollout_lengths(
    learner: Learner,
    estimator: Estimator,
    tracker: QuantileTracker | None,
    problem: Problem,
    transitions: int,
) -> dict[str, int]:
    """Return a value for each rollout length that is None, by setting name.

    Step-size schedules suit a fixed range of iterations, so a larger budget buys less noise per
    iteration. A rollout should also hold two episodes of a horizon, and half as many transitions as
    there are parameters, so that updating them does not dominate its cost.
    """
    if not isinstance(estimator, RolloutEstimator) or estimator.rollout_length is not None:
        return {}
    total_length = DEFAULT_ROLLOUT_LENGTH * count_iterations(learner, transitions)
    problem_length = max(learner.count_params(problem) / 2, 2 * (problem.horizon or 0))
    length = max(
        total_length / estimator.target_iterations,
        min(problem_length, total_length / MIN_ITERATIONS),
    )
    changes = {"gradient.rollout_length": _round_length(length)}
    if tracker is not None and tracker.rollout_length is None:
        changes["threshold.rollout_length"] = _round_length(length / 2)
    return changes


def choose_run_settings(is_published: bool, has_tracker: bool, iterations: int) -> dict[str, Any]:
    """Return the defaults, by setting name, that follow from a run's number of `iterations`.

    Args:
      is_published: Whether the multiplier is the published one, which runs without the additions.
      has_tracker: Whether the objective augments the state.
      iterations: The length of the run.
    """
    warm_up = min(WARM_UP_FRACTION * iterations, MAX_WARM_UP)
    defaults: dict[str, Any] = {
        "planned_iterations": iterations,
        "validation.enabled": not is_published,
        "multiplier.warm_up": 0.0 if is_published else warm_up,
    }
    if is_published or has_tracker:
        defaults["multiplier.smoothing"] = 0.0
    if has_tracker:
        defaults["threshold.warm_up"] = THRESHOLD_WARM_UP_FRACTION * iterations
    return defaults


def _round_length(length: float) -> int:
    rounded = LENGTH_MULTIPLE * round(length / LENGTH_MULTIPLE)
    return min(max(rounded, DEFAULT_ROLLOUT_LENGTH), MAX_ROLLOUT_LENGTH)
