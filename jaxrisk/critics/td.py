"""The base class of linear critics: TD(λ) on two predictions, over a table or over features."""

import abc
import dataclasses
from typing import Self, TypeGuard, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxrisk.backends.indexing import read_row
from jaxrisk.backends.scan import scan
from jaxrisk.core.errors import InputError, check_feature_shape
from jaxrisk.core.moments import Moments
from jaxrisk.core.ranges import Fraction
from jaxrisk.core.schedules import Schedule
from jaxrisk.core.struct import pytree_dataclass, static_field
from jaxrisk.core.types import CriticParams
from jaxrisk.critics.weights import (
    Increments,
    LinearWeights,
    MomentPair,
    SparseFeatures,
    compute_step_scale,
)
from jaxrisk.envs.protocol import (
    Problem,
    Transition,
    get_observation_size,
    has_discrete_observations,
)


@pytree_dataclass
class Critic(abc.ABC):
    """A linear TD(λ) critic with two predictions. A subclass defines them by their TD errors.

    Attributes:
      features: The features f of the first prediction, with one row per state. If None, the critic
        uses the problem's features, or a table if the problem has none. On a simulator, f is the
        observation followed by a constant 1.
      second_features: The features g of the second prediction. If None, g = f.
      step: The schedule of the step size c.
      trace: The λ of TD(λ). None selects TD(0) without eligibility traces, which is faster: with
        traces, every step updates every weight.
      normalise: Whether to divide c by the maximum of |f|² (or of |g|²) over the states. On a
        simulator the divisor is the |f|² of the current state.
    """

    features: Float[ArrayLike, "states f"] | None = None
    second_features: Float[ArrayLike, "states g"] | None = None
    step: Schedule = Schedule(1.0, exponent=0.7, delay=1.0)
    trace: Fraction | None = None
    normalise: bool = static_field(default=True)

    def on(self, problem: Problem) -> Self:
        """Resolve the defaults that depend on the problem.

        Args:
          problem: The problem to train on.

        Returns:
          This critic, with the problem's critic features if `features` is None.
        """
        if self.features is not None or problem.features is None:
            return self
        return dataclasses.replace(self, features=problem.features.critic)

    def init(self, problem: Problem) -> CriticParams:
        """Create the initial weights.

        Args:
          problem: The problem to train on.

        Returns:
          Weights that predict 0 in every state.

        Raises:
          InputError: If a feature table is set for a simulator or does not have one row per
            state, or if `second_features` is set without `features`.
        """
        has_trace = self.trace is not None
        if not has_discrete_observations(problem):
            if self._get_feature_tables():
                raise InputError(
                    "the critic's features and second_features are tables with one row per state, "
                    "but the problem is a simulator without discrete observations; set both to None"
                )
            return LinearWeights.zeros(1, get_observation_size(problem) + 1, has_trace)
        state_count = np.shape(problem.action_mask)[0]
        if self.features is None:
            if self.second_features is not None:
                raise InputError(
                    "a critic with second_features needs features too; got features=None"
                )
            return LinearWeights.zeros(state_count, 1, has_trace)
        for table in self._get_feature_tables():
            check_feature_shape("critic", table.shape, (state_count,))
        features = _pad_and_stack(self._get_feature_tables())
        step_scale = compute_step_scale(features) if self.normalise else None
        return LinearWeights.zeros(1, features.shape[1], has_trace, step_scale)

    @abc.abstractmethod
    def update(
        self, weights: CriticParams, transition: Transition, step_size: ArrayLike
    ) -> CriticParams:
        """Return the weights after a TD update on one transition."""

    @abc.abstractmethod
    def compute_td_errors(
        self, weights: CriticParams, transition: Transition, step_size: ArrayLike
    ) -> Moments:
        """Compute the TD errors of the mean and of the variance for one transition."""

    @abc.abstractmethod
    def moments(self, weights: CriticParams, state: Array) -> Moments:
        """Predict the mean and the variance for one observation, `state`."""

    def update_on_trajectory(
        self, weights: CriticParams, transitions: Transition, step_size: Array
    ) -> tuple[CriticParams, Moments]:
        """Apply `update` to consecutive transitions in order.

        Args:
          weights: The critic's current weights.
          transitions: The transitions, with a leading axis of size `rollout_length`.
          step_size: The step size c, a scalar.

        Returns:
          The updated weights, and the TD errors, shape [rollout_length]. A transition's errors are
          computed before the update on that transition.
        """
        # A loop iteration writes the weights and then reads the next transition's errors. Reading
        # before the write makes XLA copy the table, and JAX before 0.12 drops the barrier with
        # which `collect_trajectory` prevents that copy.
        initial_transition = jax.tree.map(lambda leaf: leaf[0], transitions)
        initial_errors = self.compute_td_errors(weights, initial_transition, step_size)
        next_transitions = jax.tree.map(lambda leaf: jnp.roll(leaf, -1, axis=0), transitions)
        weights, next_errors = scan(
            _update_and_compute_next_errors,
            (self, step_size),
            weights,
            (transitions, next_transitions),
        )
        td_errors = jax.tree.map(
            lambda head, tail: jnp.append(head, tail[:-1]), initial_errors, next_errors
        )
        return weights, td_errors

    def _predict_pair(self, weights: LinearWeights, observation: Array) -> MomentPair:
        return weights.predict_pair(self._compute_features(observation))

    def _apply_update(
        self,
        weights: LinearWeights,
        transition: Transition,
        increments: Increments,
        discounts: MomentPair,
    ) -> LinearWeights:
        """Apply `increments` to the weights, and decay the traces by λ · `discounts`."""
        decay = (
            0.0
            if self.trace is None
            else self.trace * (1 - jnp.asarray(transition.ends_episode, float))
        )
        trace_decays = (decay * discounts[0], decay * discounts[1])
        features = self._compute_features(transition.state)
        # Only a simulator's observations have an axis; a state index is a scalar.
        if self.normalise and jnp.ndim(transition.state) > 0:
            increments = jax.tree.map(
                lambda increment: increment / jnp.sum(jnp.square(features.vector)), increments
            )
        return weights.apply_update(features, increments, trace_decays)

    def _compute_features(self, observation: Array) -> SparseFeatures:
        if jnp.ndim(observation) > 0:
            return SparseFeatures(0, jnp.append(observation, 1)[:, None])
        if self.features is None:
            return SparseFeatures(observation, 1.0)
        rows = [read_row(table, observation) for table in self._get_feature_tables()]
        return SparseFeatures(0, _pad_and_stack(rows))

    def _get_feature_tables(self) -> list[Array]:
        """Return the feature tables that are set, in the column order of `LinearWeights`."""
        tables = (self.second_features, self.features)
        return [jnp.asarray(table, float) for table in tables if table is not None]


def is_tabular_critic(critic: object, problem: Problem) -> TypeGuard[Critic]:
    """Return whether `critic` has separate weights for every state of `problem`."""
    is_linear = isinstance(critic, Critic) and has_discrete_observations(problem)
    return is_linear and cast(Critic, critic).on(problem).features is None


def _update_and_compute_next_errors(
    constants: tuple[Critic, Array], weights: CriticParams, inputs: tuple[Transition, Transition]
) -> tuple[CriticParams, Moments]:
    critic, step_size = constants
    transition, next_transition = inputs
    weights = critic.update(weights, transition, step_size)
    return weights, critic.compute_td_errors(weights, next_transition, step_size)


def _pad_and_stack(arrays: list[Array]) -> Array:
    """Zero-pad the last axes of `arrays` to a common width, and stack them on a new last axis."""
    width = max(array.shape[-1] for array in arrays)
    padded_arrays = [
        jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, width - array.shape[-1])])
        for array in arrays
    ]
    return jnp.stack(padded_arrays, axis=-1)
