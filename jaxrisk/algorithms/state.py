"""The state of a run of the primal-dual learner."""

from typing import NamedTuple

import jax
from jaxtyping import Array

from jaxrisk.algorithms.actor import ActorState
from jaxrisk.algorithms.learner import ThresholdParams
from jaxrisk.algorithms.quantile_tracker import QuantileTrackerState
from jaxrisk.algorithms.validation import Candidate, ValidationState
from jaxrisk.core.types import EstimatorState, Params
from jaxrisk.objectives import Statistics


class State(NamedTuple):
    """The state of an `Algorithm` between iterations.

    Attributes:
      actor: The policy parameters, their running average and the optimizer state.
      multiplier: The Lagrange multipliers, shape `risk.multiplier_unit.shape`.
      estimator: The critic's weights and the state of each simulation.
      moments: The estimated statistics of the return, averaged like the parameters.
      smoothed_moments: Their moving average for the multipliers; see `Multiplier.smoothing`.
      tracker: The quantile tracker's state under state augmentation, and otherwise None.
      validation: The best tested policy and the margin, or None if validation is disabled.
      diverged: Whether a value became NaN or infinite. The run then keeps its last finite policy,
        multipliers and estimates.
      iteration: The number of completed iterations.
      key: The run's PRNG key, which is never split: each iteration folds in its index.
    """

    actor: ActorState
    multiplier: Array
    estimator: EstimatorState
    moments: Statistics
    smoothed_moments: Statistics
    tracker: QuantileTrackerState | None
    validation: ValidationState | None
    diverged: Array
    iteration: Array
    key: Array

    @property
    def candidate(self) -> Candidate:
        """The policy whose parameters are the running average of the iterates."""
        threshold_params = None if self.tracker is None else self.tracker.threshold_params
        return Candidate(self.actor.average, threshold_params, self.moments)

    @property
    def result(self) -> Candidate:
        """The learned policy: the best tested candidate, or the latest if none was tested."""
        if self.validation is None:
            return self.candidate
        is_tested = self.validation.test_count > 0
        # The fields may be NumPy or JAX arrays, and may have leading axes over runs.
        where = is_tested.__array_namespace__().where
        return jax.tree.map(
            lambda best, latest: where(is_tested.T, best.T, latest.T).T,
            self.validation.best,
            self.candidate,
        )

    @property
    def params(self) -> Params:
        """The learned policy's parameters."""
        return self.result.params

    @property
    def aim(self) -> ThresholdParams | None:
        """The learned threshold and its unit under state augmentation, or None."""
        return self.result.threshold_params
