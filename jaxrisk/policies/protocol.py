"""The interface that learners require of a parameterized policy."""

import math
from typing import Protocol

from jaxtyping import Array, Float

from jaxrisk.core.types import ArrayTree, Params
from jaxrisk.envs.protocol import Problem, Transition


class ParametricPolicy(Protocol):
    """A family of stochastic policies π(a|s; θ), whose parameters θ are any pytree of arrays.

    An implementation must itself be a pytree, such as a class that is decorated with
    `jaxrisk.pytree_dataclass`. It holds only hyperparameters: θ is passed to its methods,
    which must be pure and traceable by `jax.jit` and `jax.vmap`.

    Action selection takes three calls, so that the loop over time steps needs no PRNG key and
    repeats no work, and so that several rollouts can use common random numbers:

        sampler = policy.build_sampler(params, problem, step_count)
        noise = policy.sample_noise(problem, key, step_count)
        action = policy.select_action(sampler, observation, noise[t])  # At every step t.

    A policy for discrete states also needs `compute_probabilities(params, problem)`, which returns
    π with shape [states, actions] and is used to evaluate it. Only likelihood-ratio estimators
    call `sum_scores`. `Gibbs` and `NetworkPolicy` implement this protocol.
    """

    def init(self, problem: Problem) -> Params:
        """Return the initial parameters.

        Args:
          problem: The problem that the policy acts in.

        Returns:
          θ, a pytree of floating-point arrays.
        """

    def build_sampler(
        self, params: Params, problem: Problem, sample_count: float = math.inf
    ) -> ArrayTree:
        """Precompute everything that `select_action` needs and that is constant during a rollout.

        Args:
          params: θ, with the structure that `init` returns.
          problem: The problem that the policy acts in.
          sample_count: How many actions will be selected with the result; a Python number. It may
            decide how much to precompute, but must not change the selected actions.

        Returns:
          Any pytree of arrays. If nothing is worth precomputing, `params` itself will do.
        """

    def sample_noise(self, problem: Problem, key: Array, count: int) -> Array:
        """Sample the randomness of `count` actions, which must not depend on θ.

        Args:
          problem: The problem that the policy acts in.
          key: A PRNG key.
          count: The number of actions; a Python integer.

        Returns:
          Independent noise samples, shape [count, ...].
        """

    def select_action(self, sampler: ArrayTree, observation: Array, noise: Array) -> Array:
        """Map one noise sample to an action that is distributed as π(·|observation; θ).

        Args:
          sampler: The result of `build_sampler`.
          observation: One result of `problem.observe`: a state index or a feature vector.
          noise: One entry along the leading axis of the result of `sample_noise`.

        Returns:
          The action to pass to `problem.step`.
        """

    def sum_scores(
        self,
        params: Params,
        problem: Problem,
        transitions: Transition,
        weights: Float[Array, " steps"],
    ) -> Params:
        """Compute the weighted sum of score functions, Σ_t weights_t ∇_θ log π(a_t|s_t; θ).

        Args:
          params: θ, with the structure that `init` returns.
          problem: The problem that the policy acts in.
          transitions: The observations s_t (`state`) and actions a_t (`action`), each with a
            leading axis of length `steps`.
          weights: The weight of every step, such as its advantage, shape [steps].

        Returns:
          A pytree with the structure and shapes of `params`.
        """
