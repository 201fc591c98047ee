"""The score-function gradients of the return's mean and variance, from one trajectory."""

import dataclasses

import jax
from jaxtyping import Array, ArrayLike

from jaxrisk import rollout
from jaxrisk.core.errors import InputError
from jaxrisk.core.moments import Moments
from jaxrisk.core.ranges import Fraction, NonNegative
from jaxrisk.core.struct import pytree_dataclass
from jaxrisk.core.types import Params
from jaxrisk.critics.default import DefaultCritic
from jaxrisk.critics.gae import compute_gae
from jaxrisk.critics.neural import NetworkCritic
from jaxrisk.critics.protocol import ValueCritic
from jaxrisk.critics.variance import VarianceCritic
from jaxrisk.envs.protocol import Problem, has_discrete_observations
from jaxrisk.estimators.actor_critic import ActorCriticEstimator
from jaxrisk.estimators.base import Estimator
from jaxrisk.estimators.episode_statistics import (
    CriticEvaluation,
    EpisodeStatistics,
    StepWeights,
    update_statistics,
)
from jaxrisk.estimators.on_policy import OnPolicyState
from jaxrisk.policies.protocol import ParametricPolicy
from jaxrisk.rollout import Trajectory

DEFAULT_SIMULATOR_DECAY = 0.9
"""The default λ of generalized advantage estimation if observations are feature vectors."""


@pytree_dataclass
class ScoreFunctionEstimator(ActorCriticEstimator):
    """The score-function (likelihood-ratio) estimator of the gradients of the return's moments.

    Let δ and ε be the critic's TD errors for the mean V and the variance Λ of the return. With the
    score ψ_t = ∇ log π(a_t|s_t) and the martingale M_t = V(s₀) − E[V(s₀)] + Σ_{k<t} γᵏ δ_k,

        ∇V = E[Σ_t γᵗ δ_t ψ_t]
        ∇Λ = E[Σ_t (γ²ᵗ ε_t + 2 γᵗ δ_t M_t) ψ_t]

    Its sample complexity does not grow with the number of parameters. The critic must be a
    `VarianceCritic`, or for a simulator a `VarianceCritic` or a `NetworkCritic`.

    Attributes:
      rollout_length: The number of transitions per iteration, during which θ is fixed. If
        None, `Algorithm.plan` chooses it, and it is otherwise 1,024.
      centre: Whether to subtract the mean of a pilot rollout from the return, so that a large
        constant in the rewards neither reduces precision nor slows learning.
      compatible: If not None, this `CompatibleCritic` fits f_w = w · ψ to the advantages, and the
        gradient is computed from f_w.
      restart_rate: The per-step probability of restarting an episode, as a multiple of about 1 − γ;
        see `rollout.compute_restart_probability`. Importance weights correct for the restarts.
      decay: The λ of generalized advantage estimation. A value near 1 removes the bias of an
        inaccurate critic. None selects 0 for discrete observations, and 0.9 for a simulator.
    """

    restart_rate: NonNegative = 1.0
    decay: Fraction | None = None

    critic_types = (NetworkCritic, VarianceCritic)

    def on(
        self, problem: Problem, policy: ParametricPolicy, critic: ValueCritic
    ) -> tuple[Estimator, ValueCritic]:
        """Resolve the default `decay` and the default critic.

        Args:
          problem: The problem to train on.
          policy: The parametric policy.
          critic: The algorithm's critic.

        Returns:
          The estimator and the critic to train with.

        Raises:
          InputError: If `critic` is a `NetworkCritic` and the observations are discrete.
        """
        if has_discrete_observations(problem):
            if isinstance(critic, NetworkCritic):
                raise InputError(
                    "critic is a NetworkCritic, which requires a simulator's features, but the "
                    "problem has discrete observations; use a VarianceCritic"
                )
            return super().on(problem, policy, critic)
        if isinstance(critic, DefaultCritic):
            critic = critic.build_simulator_critic()
        if self.decay is None:
            return dataclasses.replace(self, decay=DEFAULT_SIMULATOR_DECAY), critic.on(problem)
        return self, critic.on(problem)

    def init(
        self,
        problem: Problem,
        policy: ParametricPolicy,
        critic: ValueCritic,
        params: Params,
        key: Array,
    ) -> OnPolicyState:
        """Create the estimator's state.

        Args:
          problem: The problem to train on.
          policy: The parametric policy.
          critic: The critic that `on` returned.
          params: The initial θ, any pytree of arrays.
          key: The PRNG key for the pilot rollout and for the weights of a `NetworkCritic`.

        Returns:
          The state to pass to the first call of `estimate` as `carried`.

        Raises:
          InputError: If `compatible` is set and does not support `policy`.
        """
        state = super().init(problem, policy, critic, params, key)
        if isinstance(critic, NetworkCritic):
            state = state._replace(critic_params=critic.init(problem, jax.random.fold_in(key, 1)))
        return state._replace(statistics=EpisodeStatistics.zeros())

    def _compute_advantages(
        self,
        problem: Problem,
        critic: ValueCritic,
        state: OnPolicyState,
        trajectory: Trajectory,
        start_observations: Array,
        td_errors: Moments,
        iteration: ArrayLike,
    ) -> tuple[OnPolicyState, Moments]:
        state, weights = self._update_statistics(
            problem, critic, state, trajectory, start_observations, td_errors.mean, iteration
        )
        errors = self._apply_gae(trajectory, td_errors)
        variance_terms = weights.discount * errors.variance + 2 * errors.mean * weights.martingale
        return state, Moments(weights.importance * errors.mean, weights.importance * variance_terms)

    def _update_statistics(
        self,
        problem: Problem,
        critic: ValueCritic,
        state: OnPolicyState,
        trajectory: Trajectory,
        start_observations: Array,
        td_errors: Array,
        iteration: ArrayLike,
    ) -> tuple[OnPolicyState, StepWeights]:
        """Add `trajectory` to `state.statistics`, and also return the weights of its steps."""
        assert state.statistics is not None
        evaluation = CriticEvaluation(
            critic, state.critic_params, state.return_offset, start_observations, td_errors
        )
        statistics, weights = update_statistics(
            state.statistics, problem, trajectory, evaluation, self.restart_rate, iteration
        )
        return state._replace(statistics=statistics), weights

    def _apply_gae(self, trajectory: Trajectory, td_errors: Moments) -> Moments:
        if self.decay is None:
            return td_errors
        return compute_gae(trajectory.transitions, td_errors, self.decay)

    def _compute_restart_probability(self, problem: Problem) -> ArrayLike:
        return rollout.compute_restart_probability(problem, self.restart_rate, self.step_count)
