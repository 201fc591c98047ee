"""One iteration of the primal-dual learner: simulation, the three updates, and validation."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike

from jaxrisk.algorithms.actor import Actor, ActorState
from jaxrisk.algorithms.learner import Info
from jaxrisk.algorithms.multiplier import Multiplier
from jaxrisk.algorithms.quantile_tracker import QuantileTracker, QuantileTrackerState
from jaxrisk.algorithms.state import State
from jaxrisk.algorithms.validation import Phase, Validation
from jaxrisk.backends.barrier import materialize
from jaxrisk.backends.indexing import read_row
from jaxrisk.backends.rows import LazyTable, Rows, is_lazy
from jaxrisk.backends.scan import select_rarely
from jaxrisk.core.moments import Moments
from jaxrisk.core.precision import is_finite
from jaxrisk.core.types import ArrayTree, EstimatorState, Params
from jaxrisk.envs.protocol import Problem
from jaxrisk.estimators.base import AnyCritic, Estimate, Estimator
from jaxrisk.objectives import Objective, Statistics, VarianceLimit
from jaxrisk.policies.protocol import ParametricPolicy

TRACKER_STREAM = 2**31 - 1
"""Folded into a key to give the quantile tracker a stream that no iteration index produces."""
RESTART_MULTIPLIER = 1.5
"""The Lagrange multipliers after a restart, in units."""
MIN_RESTART_ITERATIONS = 150
"""With fewer iterations left, a restarted actor could not converge."""


class _Update(NamedTuple):
    """The result of `_apply_chain_rule` or `_apply_augmentation` for one iteration."""

    gradient: Params
    excess: Array
    statistics: Statistics
    estimator_state: EstimatorState
    tracker_state: QuantileTrackerState | None = None
    error: ArrayLike = 0.0
    """A lower bound on the standard error of `excess`."""
    auxiliary: ArrayTree = None


class PrimalDualLoop(NamedTuple):
    """The fields of an `Algorithm` whose defaults have been resolved."""

    risk: Objective
    gradient: Estimator
    critic: AnyCritic
    policy: ParametricPolicy
    actor: Actor
    multiplier: Multiplier
    threshold: QuantileTracker | None
    validation: Validation
    planned_iterations: int

    def init(
        self, problem: Problem, params: Params, center: Params, estimator_key: Array, run_key: Array
    ) -> State:
        """Return the state before the first iteration. See `ActorState` for `center`."""
        multiplier = self.multiplier.init(self.risk)
        statistics: Statistics = Moments(jnp.zeros(()), jnp.zeros(()))
        tracker_state = None
        if self.threshold is not None:
            tracker_key = jax.random.fold_in(estimator_key, TRACKER_STREAM)
            tracker_state, statistics = self.threshold.init(
                self.risk, problem, self.policy, params, tracker_key
            )
            problem = self.threshold.build_lagrangian_problem(
                self.risk, problem, tracker_state, multiplier
            )
        actor = self.actor.init(params, center)
        if has_lazy_updates(self, problem):
            actor = actor._replace(update_counts=jnp.zeros((len(params), 1)))
        state = State(
            actor=actor,
            multiplier=multiplier,
            estimator=self.gradient.init(problem, self.policy, self.critic, params, estimator_key),
            moments=statistics,
            smoothed_moments=statistics,
            tracker=tracker_state,
            validation=None,
            diverged=jnp.bool(False),
            iteration=jnp.int32(0),
            key=run_key,
        )
        if not self.validation.enabled:
            return state
        return state._replace(validation=self.validation.init(self.risk, state.candidate))

    def step(self, problem: Problem, state: State) -> tuple[State, Info]:
        """Run one iteration. A diverged run keeps its last finite policy and estimates."""
        iteration = state.iteration
        phase = self.validation.get_phase(self.risk, iteration, self.planned_iterations)
        actor = state.actor
        params = _select_params(phase.is_test, actor)
        rule = self._apply_chain_rule if self.threshold is None else self._apply_augmentation
        update = rule(problem, state, params, phase)
        # Without the barrier, XLA would recompute the gradient in each of its consumers.
        gradient = materialize(update.gradient)
        age = iteration - (0 if state.validation is None else state.validation.restart_iteration)
        rows: Rows | None = update.auxiliary if is_lazy(params) else None
        state = state._replace(
            actor=actor if rows is None else rows.take(actor), estimator=update.estimator_state
        )
        learned = {
            "actor": self.actor.update(state.actor, gradient, age),
            "multiplier": self.multiplier.update(self.risk, state.multiplier, update.excess, age),
            "moments": self.actor.update_average(state.moments, update.statistics, age),
        }
        simulated = {
            "tracker": update.tracker_state,
            "smoothed_moments": self._smooth(state, update.statistics),
        }
        # The actor's projection hides overflow, so its gradient is tested instead of its state.
        is_valid = self.actor.is_update_finite(gradient) & is_finite(
            learned["multiplier"], learned["moments"], simulated
        )
        diverged = state.diverged | ~is_valid
        state = _replace_unless(diverged | phase.is_test, state, learned)
        state = _replace_unless(diverged, state, simulated)
        state = state._replace(diverged=diverged)
        if rows is not None:
            updated = rows.put(actor, state.actor)._replace(initial_params=actor.initial_params)
            state = state._replace(actor=updated)
        if state.validation is not None:
            state = self._validate_candidate(state, phase, update)
        info = Info(update.statistics.mean, update.statistics.variance, state.multiplier.sum())
        return state._replace(iteration=iteration + 1), info

    def _validate_candidate(self, state: State, phase: Phase, update: _Update) -> State:
        """Return `state` after the validation's update, and after any restart."""
        assert state.validation is not None
        phase = phase._replace(ends_test=phase.ends_test & ~state.diverged)
        validation = self.validation.update(
            self.risk, state.validation, phase, state.candidate, update.statistics, update.error
        )
        remaining = self.planned_iterations - state.iteration
        can_restart = phase.ends_test & (remaining > MIN_RESTART_ITERATIONS)
        restarts = can_restart & self.validation.is_stalled(self.risk, validation, state.multiplier)
        actor = state.actor
        params, update_counts = select_rarely(
            restarts,
            (actor.initial_params, optax.tree.zeros_like(actor.update_counts)),
            (actor.params, actor.update_counts),
        )
        # A positive multiplier leads away from the optimum that the warm-up led to.
        multiplier = RESTART_MULTIPLIER * self.risk.multiplier_unit
        return state._replace(
            actor=actor._replace(params=params, update_counts=update_counts),
            multiplier=jnp.where(restarts, multiplier, state.multiplier),
            validation=validation.restart_if(restarts, state.iteration + 1),
        )

    def _apply_chain_rule(
        self, problem: Problem, state: State, params: Params, phase: Phase
    ) -> _Update:
        """Differentiate the Lagrangian through the estimated mean and variance."""
        estimator_state, estimate = self._estimate(problem, state, params)
        excess, multiplier = self._compute_penalty(state, estimate.moments)
        estimator_state, gradient = self.gradient.direction(
            estimator_state, estimate, self.risk, multiplier, state.iteration
        )
        return _Update(
            gradient, excess, estimate.moments, estimator_state, auxiliary=estimate.auxiliary
        )

    def _apply_augmentation(
        self, problem: Problem, state: State, params: Params, phase: Phase
    ) -> _Update:
        """Maximize the mean return of the augmented problem whose rewards encode the Lagrangian."""
        assert self.threshold is not None
        assert state.tracker is not None
        key = jax.random.fold_in(jax.random.fold_in(state.key, state.iteration), TRACKER_STREAM)
        # A test discards the returns of earlier policies, and holds the threshold fixed.
        return_count = jnp.where(phase.starts_test, 0, state.tracker.return_count)
        tracker_state, statistics = self.threshold.update(
            self.risk,
            problem,
            self.policy,
            params,
            state.tracker._replace(return_count=return_count),
            key,
            state.iteration,
        )
        tracker_state = _replace_unless(
            ~phase.is_test, tracker_state, {"threshold_params": state.tracker.threshold_params}
        )
        excess, multiplier = self._compute_penalty(state, statistics)
        problem = self.threshold.build_lagrangian_problem(
            self.risk, problem, tracker_state, multiplier
        )
        estimator_state, estimate = self._estimate(problem, state, params)
        # `VarianceLimit()` has no bound, so this is the gradient of the mean.
        estimator_state, gradient = self.gradient.direction(
            estimator_state, estimate, VarianceLimit(), jnp.zeros(()), state.iteration
        )
        error = self.threshold.estimate_excess_error(self.risk, tracker_state)
        return _Update(
            gradient, excess, statistics, estimator_state, tracker_state, error, estimate.auxiliary
        )

    def _estimate(
        self, problem: Problem, state: State, params: Params
    ) -> tuple[EstimatorState, Estimate]:
        key = jax.random.fold_in(state.key, state.iteration)
        return self.gradient.estimate(
            problem, self.policy, self.critic, params, state.estimator, key, state.iteration
        )

    def _compute_penalty(self, state: State, statistics: Statistics) -> tuple[Array, Array]:
        """Return the excess over the tightened bounds, and the effective multipliers."""
        margin = 0.0 if state.validation is None else state.validation.margin
        smoothed = self._smooth(state, statistics)
        excess = self.multiplier.excess(self.risk, smoothed, state.iteration, margin)
        return excess, self.multiplier.price(state.multiplier, excess)

    def _smooth(self, state: State, statistics: Statistics) -> Statistics:
        if self.multiplier.smoothing is None:
            return statistics
        step_size = jnp.maximum(1 - self.multiplier.smoothing, 1 / (1 + state.iteration))
        return optax.incremental_update(statistics, state.smoothed_moments, step_size)


def has_lazy_updates(components: Any, problem: Problem) -> bool:
    """Return whether an `Algorithm` or its loop updates only the rows that it visits in `problem`.

    The state of an arbitrary Optax optimizer may not consist of rows.
    """
    is_built_in = isinstance(components.actor.optimizer, str)
    return is_built_in and components.gradient.accepts_lazy_table(
        problem, components.policy, components.critic
    )


def _select_params(is_test: Array, actor: ActorState) -> Params:
    """Return the parameters to simulate: the average during a test, and otherwise the iterate."""
    if actor.update_counts is None:
        return optax.tree.where(is_test, actor.average, actor.params)
    return LazyTable(Partial(_select_row, is_test, actor.average, actor.params))


def _select_row(condition: Array, on_true: Array, on_false: Array, index: Array) -> Array:
    return jnp.where(condition, read_row(on_true, index), read_row(on_false, index))


def _replace_unless(condition: Array, record: Any, fields: dict[str, ArrayTree]) -> Any:
    """Return the named tuple `record` with the values in `fields`, unless `condition` holds."""
    return record._replace(
        **{
            name: optax.tree.where(condition, getattr(record, name), value)
            for name, value in fields.items()
        }
    )
