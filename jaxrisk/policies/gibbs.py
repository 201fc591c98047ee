"""Gibbs (softmax) policies over the available actions of a finite set of states."""

import functools
import math
from types import SimpleNamespace
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, UInt32

from jaxrisk.backends.barrier import materialize
from jaxrisk.backends.random import sample_uint32
from jaxrisk.backends.reductions import MAX_UNROLLED_LENGTH, reduce_rows
from jaxrisk.backends.rows import LazyTable, Rows, Table, has_sparse_visits, is_lazy, map_rows
from jaxrisk.backends.scan import scatter_add
from jaxrisk.core.errors import check_feature_shape
from jaxrisk.core.precision import matmul
from jaxrisk.core.struct import pytree_dataclass
from jaxrisk.envs.protocol import Problem, Transition, has_discrete_observations
from jaxrisk.policies.sampler import (
    SamplingTree,
    build_sampling_tree,
    sample_from_logits,
    sample_from_tree,
    stack_columns,
)

StateActionArray = Float[Array, "states actions"]


@pytree_dataclass
class Gibbs:
    """The softmax policy π(a|s) ∝ exp(θ · φ(s, a)), for a problem with finitely many states.

    It implements `ParametricPolicy`. θ has shape [parameters] if there are features, and otherwise
    is a table of logits, shape [states, actions]. Actions that `problem.action_mask` excludes have
    probability 0.

    Attributes:
      features: φ, shape [states, actions, parameters]. If None, the problem's policy features are
        used, or one parameter per state-action pair if the problem has none.
    """

    features: Float[ArrayLike, "states actions parameters"] | None = None

    def get_features(self, problem: Problem) -> Float[Array, "states actions parameters"] | None:
        """Return the features φ that apply to `problem`.

        Args:
          problem: A problem with finitely many states.

        Returns:
          φ, shape [states, actions, parameters], or None if θ is a table of logits.

        Raises:
          InputError: If `features` does not match the problem's states and actions.
        """
        if self.features is not None:
            check_feature_shape("policy", np.shape(self.features), np.shape(problem.action_mask))
            return jnp.asarray(self.features, float)
        return None if problem.features is None else jnp.asarray(problem.features.policy, float)

    def init(self, problem: Problem) -> Array:
        """Return the parameters of the uniform policy.

        Args:
          problem: A problem with finitely many states.

        Returns:
          Zeros, shape [parameters] with features and [states, actions] without.

        Raises:
          InputError: If `features` does not match the problem's states and actions.
        """
        features = self.get_features(problem)
        return jnp.zeros(np.shape(problem.action_mask) if features is None else features.shape[-1])

    def compute_logits(self, params: Array, problem: Problem) -> StateActionArray:
        """Compute θ · φ(s, a), without masking unavailable actions.

        Args:
          params: θ, with the shape that `init` returns.
          problem: A problem with finitely many states.

        Returns:
          The logits, shape [states, actions].
        """
        features = self.get_features(problem)
        return params if features is None else matmul(features, params)

    def compute_probabilities(self, params: Array, problem: Problem) -> StateActionArray:
        """Compute π(a|s) for every state and action.

        Args:
          params: θ, with the shape that `init` returns.
          problem: A problem with finitely many states.

        Returns:
          The probabilities, shape [states, actions]. Every row sums to 1.
        """
        unnormalized = _exponentiate_logits(self._compute_masked_logits(params, problem))
        return unnormalized / reduce_rows(jnp.add, unnormalized)

    def sum_state_action_scores(
        self, params: Array, problem: Problem, weights: StateActionArray
    ) -> Array:
        """Compute Σ_{s,a} weights(s, a) ψ(s, a).

        The score function is ψ(s, a) = ∇ log π(a|s) = φ(s, a) − Σ_b π(b|s) φ(s, b).

        Args:
          params: θ, with the shape that `init` returns.
          problem: A problem with finitely many states.
          weights: The weight of every state-action pair, shape [states, actions].

        Returns:
          The sum, with the shape of `params`.
        """
        unnormalized = _exponentiate_logits(self._compute_masked_logits(params, problem))
        expected_weights = unnormalized * (
            reduce_rows(jnp.add, weights) / reduce_rows(jnp.add, unnormalized)
        )
        _, logits_vjp = jax.vjp(lambda params: self.compute_logits(params, problem), params)
        return logits_vjp(weights - expected_weights)[0]

    def sum_scores(
        self,
        params: Array,
        problem: Problem,
        transitions: Transition,
        weights: Float[Array, " steps"],
    ) -> Array:
        """Compute Σ_t weights_t ∇ log π(a_t|s_t) over a sequence of transitions.

        Args:
          params: θ, with the shape that `init` returns.
          problem: A problem with finitely many states.
          transitions: The state indices s_t and action indices a_t, each of shape [steps].
          weights: The weight of every step, shape [steps].

        Returns:
          The sum, with the shape of `params`.
        """
        # Accumulating by state-action pair keeps the parameter axis out of the sum over steps.
        state_count, action_count = jnp.shape(problem.action_mask)
        pair_indices = transitions.state * action_count + transitions.action
        zeros = jnp.zeros(state_count * action_count, weights.dtype)
        pair_weights = scatter_add(zeros, pair_indices, materialize(weights))
        return self.sum_state_action_scores(
            params, problem, pair_weights.reshape(state_count, action_count)
        )

    def compute_ascent_direction(
        self, params: Array, problem: Problem, probability_gradient: StateActionArray
    ) -> Array:
        """Compute a direction in θ that increases a function of the action probabilities.

        With features, the direction is the gradient. For a table of logits it omits the gradient's
        factor π(a|s), as the natural gradient does, so that an action whose probability has
        vanished can recover.

        Args:
          params: θ, with the shape that `init` returns.
          problem: A problem with finitely many states.
          probability_gradient: The function's derivatives with respect to π(a|s), shape
            [states, actions].

        Returns:
          The direction, with the shape of `params`.
        """
        probabilities = self.compute_probabilities(params, problem)
        if self.get_features(problem) is not None:
            weights = probabilities * probability_gradient
            return self.sum_state_action_scores(params, problem, weights)
        baseline = reduce_rows(jnp.add, probabilities * probability_gradient)
        return (probability_gradient - baseline) * problem.action_mask

    def build_sampler(
        self, params: Any, problem: Problem, sample_count: float = math.inf
    ) -> SamplingTree | Table:
        """Precompute the tables that `select_action` samples from.

        Args:
          params: θ, with the shape that `init` returns. A table of logits may be lazy.
          problem: A problem with finitely many states.
          sample_count: How many actions will be selected with the result.

        Returns:
          A sampling tree for every state, or a lazy table of masked logits if there are many more
          states than samples. Both select the same actions.
        """
        mask = problem.action_mask
        if is_lazy(params) or has_sparse_visits(len(mask), sample_count):
            return map_rows(_mask_logits, self.compute_logits(params, problem), mask, lazy=True)
        return build_sampling_tree(
            _exponentiate_logits(self._compute_masked_logits(params, problem))
        )

    def sample_noise(self, problem: Problem, key: Array, count: int) -> UInt32[Array, " count"]:
        """Sample the randomness of `count` actions.

        Args:
          problem: Unused.
          key: A PRNG key.
          count: The number of actions.

        Returns:
          Uniform odd 32-bit integers, shape [count].
        """
        # Setting the lowest bit excludes 0, which would select action 0 even where it is masked.
        return sample_uint32(key, count) | 1

    def select_action(
        self, sampler: SamplingTree | LazyTable, observation: Array, noise: Array
    ) -> UInt32[Array, ""]:
        """Select an action by inverting the cumulative distribution of π(·|observation).

        Args:
          sampler: The result of `build_sampler`.
          observation: A state index, shape [].
          noise: One entry of the result of `sample_noise`.

        Returns:
          The action index, shape [].
        """
        if isinstance(sampler, list):
            return sample_from_tree(sampler, observation, noise)
        return sample_from_logits(sampler.compute_row(observation), noise)

    def _compute_masked_logits(self, params: Array, problem: Problem) -> StateActionArray:
        return _mask_logits(self.compute_logits(params, problem), problem.action_mask)


def is_tabular_policy(policy: object, problem: Problem) -> bool:
    """Return whether the parameters of `policy` on `problem` are a table of logits."""
    if not (isinstance(policy, Gibbs) and has_discrete_observations(problem)):
        return False
    return policy.features is None and problem.features is None


def take_policy_rows(rows: Rows, params: Any, problem: Problem) -> tuple[Array, Problem]:
    """Return the arguments with which `Gibbs` computes the policy in only the states `rows`."""
    if not is_lazy(params):
        return params, problem
    view = SimpleNamespace(action_mask=rows.take(problem.action_mask), features=None)
    return rows.take(params), cast(Problem, view)


def _mask_logits(logits: StateActionArray, action_mask: Array) -> StateActionArray:
    return jnp.where(action_mask, logits, -jnp.inf)


def _exponentiate_logits(logits: StateActionArray) -> StateActionArray:
    """Return unnormalized probabilities, scaled so that the maximum of every row is 1."""
    # The barriers stop XLA from recomputing these values in every consumer.
    if logits.shape[1] > MAX_UNROLLED_LENGTH:
        maximum = reduce_rows(jnp.maximum, lax.stop_gradient(logits))
        return materialize(jnp.exp(logits - maximum))
    columns = materialize(jnp.unstack(logits, axis=1))
    maximum = materialize(functools.reduce(jnp.maximum, lax.stop_gradient(columns)))
    return stack_columns([jnp.exp(column - maximum) for column in columns])
