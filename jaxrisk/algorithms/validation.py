"""Tests candidate policies during a run, and keeps the best one that is shown to be feasible.

A run consists of cycles of `CYCLE_BATCHES` batches of iterations, and ends with a complete cycle.
In the later cycles, the last batches are a test: the actor and the multipliers pause, and the
estimator simulates the averaged parameters. Its estimates then describe the very policy that the
run would return, and their scatter between batches gives a standard error.
"""

from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import optax
from annotated_types import Gt
from jaxtyping import Array, ArrayLike

from jaxrisk.algorithms.learner import ThresholdParams
from jaxrisk.backends.scan import select_rarely
from jaxrisk.core.ranges import Fraction, NonNegative
from jaxrisk.core.struct import pytree_dataclass, static_field
from jaxrisk.core.types import Params
from jaxrisk.objectives import Objective, Statistics

CYCLES_PER_RUN = 10
CYCLE_BATCHES = 10
MEASURED_BATCHES = 4
"""A test has one more batch at its start, in which the critic adapts to the candidate."""
MIN_MARGIN = 0.002
"""The margin of noiseless estimates, which leaves room for the multiplier's oscillation."""
MARGIN_STEP_SIZE = 0.7
MAX_MARGIN_STEP = 0.1
"""Limits the effect of a test whose violation is large because the run has not converged."""
ERROR_STEP_SIZE = 0.3
"""The weight of the latest test in the squared standard error, which is pooled over tests."""


class Candidate(NamedTuple):
    """A policy that a run may return.

    Attributes:
      params: Its parameters.
      threshold_params: Its threshold under state augmentation, and otherwise None.
      statistics: The run's estimates for it.
    """

    params: Params
    threshold_params: ThresholdParams | None
    statistics: Statistics


class ValidationState(NamedTuple):
    """The state of a `Validation`.

    Attributes:
      best: The best candidate tested so far. It is not used before the first test ends.
      test_count: The number of completed tests.
      restart_iteration: The iteration at which the actor last started from its initial parameters.
      margin: The relative excess by which the multipliers aim inside each bound.
      error: The standard error of a test's relative excess, for each constraint.
      batch_means: The mean statistics of the current test's batches, along a leading axis.
    """

    best: Candidate
    test_count: Array
    restart_iteration: Array
    margin: Array
    error: Array
    batch_means: Statistics

    def restart_if(self, condition: Array, iteration: Array) -> "ValidationState":
        """Return the state for an actor that starts again at `iteration` if `condition` holds."""
        return self._replace(
            restart_iteration=jnp.where(condition, iteration, self.restart_iteration),
            margin=jnp.where(condition, MIN_MARGIN, self.margin),
        )


class Phase(NamedTuple):
    """The role of one iteration.

    Attributes:
      is_test: Whether it simulates the candidate, and leaves the actor and multipliers unchanged.
      starts_test: Whether it is the first iteration of a test.
      ends_test: Whether it is the last.
      batch_weights: Its weight in the mean of each measured batch, shape [MEASURED_BATCHES].
    """

    is_test: Array
    starts_test: Array
    ends_test: Array
    batch_weights: Array


@pytree_dataclass
class Validation:
    """Selects a run's result among tested candidates, and aims inside the bounds.

    A candidate passes if its estimated excess is below 0 by `confidence` standard errors. The
    result is the passing candidate with the best estimated objective or, if none passes, the
    latest one that is not clearly worse than an earlier one. After every test, the margin moves so
    that the next candidate's excess is `slack` standard errors below 0. That also corrects any bias
    of the training estimates.

    Tests use the run's own rollouts, and a run without a constraint has none.

    Attributes:
      enabled: If false, the result is the running average of the iterates. None means true, unless
        `multiplier.relative` is false, which selects the published algorithms.
      start: The fraction of the run after which cycles include a test.
      confidence: The number of standard errors by which a candidate must be feasible.
      slack: The number of standard errors by which the run aims inside the bounds.
      max_margin: The upper bound of the margin, as a relative excess.
      stall: If the best candidate is infeasible and a multiplier exceeds this many units after a
        test, the policy is at an infeasible local minimum of the risk, and the actor restarts.
    """

    enabled: bool | None = static_field(default=None)
    start: Fraction = 0.4
    confidence: NonNegative = 1.65
    slack: NonNegative = 2.3
    max_margin: Fraction = 0.3
    stall: Annotated[float, Gt(0)] = 1000.0

    def init(self, risk: Objective, candidate: Candidate) -> ValidationState:
        """Return the state before the first iteration, whose policy is `candidate`."""
        zeros = jnp.zeros(jnp.shape(risk.multiplier_unit))
        batch_means = jax.tree.map(
            lambda leaf: jnp.zeros((MEASURED_BATCHES, *jnp.shape(leaf))), candidate.statistics
        )
        return ValidationState(
            candidate, jnp.int32(0), jnp.int32(0), zeros + MIN_MARGIN, zeros, batch_means
        )

    def get_phase(self, risk: Objective, iteration: Array, iteration_count: int) -> Phase:
        """Return the role of `iteration` in a run of `iteration_count`. The cycles never end."""
        batch_length = max(1, iteration_count // (CYCLES_PER_RUN * CYCLE_BATCHES))
        cycle_length = CYCLE_BATCHES * batch_length
        test_length = (1 + MEASURED_BATCHES) * batch_length
        remaining = (iteration_count - 1 - iteration) % cycle_length
        cycle_start = iteration + 1 + remaining - cycle_length
        is_constrained = jnp.array([constraint.is_active for constraint in risk.constraints]).any()
        has_test = is_constrained & (cycle_start + 1 >= self.start * iteration_count)
        has_test &= bool(self.enabled)
        is_in_batch = remaining // batch_length == jnp.arange(MEASURED_BATCHES)
        return Phase(
            is_test=has_test & (remaining < test_length),
            starts_test=has_test & (remaining == test_length - 1),
            ends_test=has_test & (remaining == 0),
            batch_weights=jnp.where(has_test & is_in_batch, 1 / batch_length, 0),
        )

    def update(
        self,
        risk: Objective,
        state: ValidationState,
        phase: Phase,
        candidate: Candidate,
        estimate: Statistics,
        min_error: ArrayLike,
    ) -> ValidationState:
        """Record one iteration, and judge the candidate if its test ends.

        Args:
          risk: The objective.
          state: The current state.
          phase: The iteration's phase.
          candidate: The averaged parameters and statistics after the iteration.
          estimate: The iteration's estimate of the statistics.
          min_error: A lower bound on the standard error of each relative excess, for estimates
            whose batches share samples.

        Returns:
          The next state.
        """

        def accumulate(means: Array, value: Array) -> Array:
            increments = jnp.einsum("b,...->b...", phase.batch_weights, value, precision="highest")
            return jnp.where(phase.starts_test, 0, means) + increments

        state = state._replace(batch_means=jax.tree.map(accumulate, state.batch_means, estimate))
        statistics = jax.tree.map(lambda leaf: leaf.mean(axis=0), state.batch_means)
        excess = jnp.asarray(risk.compute_excess(statistics))
        error = jnp.maximum(_pool_errors(risk, state, excess), min_error)
        is_better = self._is_better(risk, statistics, state.best.statistics, error)
        is_accepted = phase.ends_test & (is_better | (state.test_count == 0))
        tested = candidate._replace(statistics=statistics)

        margin_error = excess + self.slack * error + MIN_MARGIN
        margin_step = jnp.clip(MARGIN_STEP_SIZE * margin_error, -MAX_MARGIN_STEP, MAX_MARGIN_STEP)
        margin = jnp.clip(state.margin + margin_step, MIN_MARGIN, self.max_margin)
        return state._replace(
            best=select_rarely(is_accepted, tested, state.best),
            test_count=state.test_count + phase.ends_test,
            margin=jnp.where(phase.ends_test, margin, state.margin),
            error=jnp.where(phase.ends_test, error, state.error),
        )

    def is_stalled(self, risk: Objective, state: ValidationState, multiplier: Array) -> Array:
        """Return whether the actor should restart, given the state after a test.

        Args:
          risk: The objective.
          state: The result of `update`.
          multiplier: The Lagrange multipliers.
        """
        has_failed = risk.compute_max_excess(state.best.statistics) > 0
        return has_failed & jnp.any(multiplier > self.stall * risk.multiplier_unit)

    def _bound_excess(self, risk: Objective, statistics: Statistics, error: Array) -> Array:
        """Return the upper confidence bound of the largest relative excess."""
        return jnp.max(risk.compute_excess(statistics) + self.confidence * error)

    def _is_better(
        self, risk: Objective, challenger: Statistics, incumbent: Statistics, error: Array
    ) -> Array:
        """Compare two tested candidates. Both are judged by the latest standard `error`."""
        challenger_excess = self._bound_excess(risk, challenger, error)
        incumbent_excess = self._bound_excess(risk, incumbent, error)
        has_higher_value = risk.compute_value(challenger) >= risk.compute_value(incumbent)
        return jnp.where(
            incumbent_excess > 0,
            challenger_excess < incumbent_excess + self.confidence * jnp.max(error),
            (challenger_excess <= 0) & has_higher_value,
        )


def _pool_errors(risk: Objective, state: ValidationState, excess: Array) -> Array:
    """Return the standard error of `excess` by batch means, pooled with that of earlier tests."""
    batch_excess = jnp.asarray(risk.compute_excess(state.batch_means))
    # Far outside the bound the noise grows with the excess, and would mislead later tests.
    variance = jnp.var(batch_excess / jnp.maximum(excess, 1), axis=0, ddof=1) / MEASURED_BATCHES
    step_size = jnp.maximum(1 / (1 + state.test_count), ERROR_STEP_SIZE)
    # The small constant keeps the root differentiable.
    return jnp.sqrt(optax.incremental_update(variance, state.error**2, step_size) + 1e-18)
