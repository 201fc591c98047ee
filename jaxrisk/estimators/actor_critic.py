"""Policy gradients that weight the score of every action by a critic's advantage estimate."""

import abc
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike

from jaxrisk.backends.scan import scan
from jaxrisk.core.moments import Moments, shift_mean
from jaxrisk.core.schedules import Schedule
from jaxrisk.core.struct import pytree_dataclass
from jaxrisk.core.types import Params
from jaxrisk.critics.average import AverageCritic
from jaxrisk.critics.compatible import CompatibleCritic
from jaxrisk.critics.protocol import ValueCritic
from jaxrisk.critics.weights import LinearWeights, SparseFeatures, compute_step_scale
from jaxrisk.envs.protocol import Problem, Transition, has_discrete_observations
from jaxrisk.estimators.base import Estimate, ascent, check_policy_type
from jaxrisk.estimators.on_policy import OnPolicyEstimator, OnPolicyState
from jaxrisk.estimators.start_distribution import predict_start_moments
from jaxrisk.objectives import Objective
from jaxrisk.policies.gibbs import Gibbs
from jaxrisk.policies.neural import NetworkPolicy
from jaxrisk.policies.protocol import ParametricPolicy
from jaxrisk.rollout import OnlineCriticUpdate, Trajectory


class _FactoredJacobian(NamedTuple):
    """A Jacobian whose rows are `sum_weighted_scores` applied to the rows of `advantages`."""

    sum_weighted_scores: Callable[[Array], Params]
    advantages: Moments


@pytree_dataclass
class ActorCriticEstimator(OnPolicyEstimator):
    """Estimates the gradient of a moment as Σ_t A_t ψ_t, where ψ_t = ∇ log π(a_t|s_t).

    A subclass defines the advantages A_t of the mean and of the variance.

    Attributes:
      compatible: If not None, this critic fits f_w = w · ψ to the advantages, and the gradient is
        computed from f_w.
    """

    compatible: CompatibleCritic | None = None

    @property
    def fast_schedules(self) -> dict[str, Schedule]:
        """The compatible critic's step-size schedule, if there is such a critic."""
        return {} if self.compatible is None else {"gradient.compatible.step": self.compatible.step}

    def init(
        self,
        problem: Problem,
        policy: ParametricPolicy,
        critic: ValueCritic,
        params: Params,
        key: Array,
    ) -> OnPolicyState:
        """Create the state, including any compatible critic's weights; see `Estimator.init`."""
        compatible_params = None
        if self.compatible is not None:
            policy_type = Gibbs if has_discrete_observations(problem) else NetworkPolicy
            check_policy_type(policy, policy_type, type(self.compatible).__name__)
            compatible_params = self.compatible.init(problem, policy)
        state = super().init(problem, policy, critic, params, key)
        return state._replace(compatible_params=compatible_params)

    def direction(
        self,
        carried: OnPolicyState,
        estimate: Estimate,
        risk: Objective,
        price: Array,
        iteration: ArrayLike,
    ) -> tuple[OnPolicyState, Params]:
        """Compute the gradient of the Lagrangian; see `Estimator.direction`."""
        if not isinstance(estimate.auxiliary, tuple):
            return super().direction(carried, estimate, risk, price, iteration)
        # The sum of scores is linear in the advantages. Combining the advantages first requires
        # one sum instead of one per row of the Jacobian.
        sum_weighted_scores, advantages = estimate.auxiliary
        return carried, sum_weighted_scores(ascent(risk, price, estimate.moments, advantages))

    def _build_critic_update(
        self, critic: ValueCritic, state: OnPolicyState, iteration: ArrayLike
    ) -> OnlineCriticUpdate | None:
        return OnlineCriticUpdate(critic, state.critic_params, critic.step(iteration))

    def _process_trajectory(
        self,
        problem: Problem,
        policy: ParametricPolicy,
        critic: ValueCritic,
        params: Params,
        state: OnPolicyState,
        trajectory: Trajectory,
        start_observations: Array,
        key: Array,
        iteration: ArrayLike,
    ) -> tuple[OnPolicyState, Estimate]:
        transitions = trajectory.transitions
        assert trajectory.critic_output is not None
        critic_params, td_errors = trajectory.critic_output
        state, advantages = self._compute_advantages(
            problem, critic, state, trajectory, start_observations, td_errors, iteration
        )
        state = state._replace(critic_params=critic_params)
        if state.statistics is None:
            prediction = predict_start_moments(critic, critic_params, start_observations)
            moments = shift_mean(prediction, state.return_offset)
        else:
            moments = state.statistics.moments
        sample_count = self.step_count if self.average else state.mean_episode_count

        if self.compatible is not None:
            compatible_params, jacobian = _estimate_compatible_jacobian(
                self.compatible,
                problem,
                policy,
                params,
                state.compatible_params,
                transitions,
                advantages,
                sample_count,
                iteration,
            )
            return state._replace(compatible_params=compatible_params), Estimate(moments, jacobian)

        # Binding the policy as an argument keeps its arrays leaves of the `Estimate` pytree.
        sum_weighted_scores = Partial(type(policy).sum_scores, policy, params, problem, transitions)
        advantages = Moments(*(advantage * (1 / sample_count) for advantage in advantages))
        jacobian = Moments(*map(sum_weighted_scores, advantages))
        return state, Estimate(
            moments, jacobian, _FactoredJacobian(sum_weighted_scores, advantages)
        )

    @abc.abstractmethod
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
        """Compute the advantages of both moments, shape [rollout_length], and the updated state.

        `state.critic_params` holds the critic's weights before the update on `trajectory`.
        """


@pytree_dataclass
class AverageRewardEstimator(ActorCriticEstimator):
    """Estimates the gradients of the long-run mean ρ and variance η − ρ² of the reward.

    η is the long-run mean of the squared reward. With an `AverageCritic`'s TD errors δ for the
    reward and ε for its square, and the score ψ, ∇ρ = E[δ ψ] and ∇(η − ρ²) = E[(ε − 2ρδ) ψ].
    The expectations are estimated by averages over the steps of a rollout.
    """

    critic_types = (AverageCritic,)
    average = True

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
        return state, td_errors


def _estimate_compatible_jacobian(
    compatible: CompatibleCritic,
    problem: Problem,
    policy: ParametricPolicy,
    params: Array,
    weights: LinearWeights,
    transitions: Transition,
    advantages: Moments,
    sample_count: ArrayLike,
    iteration: ArrayLike,
) -> tuple[LinearWeights, Moments]:
    """Fit f_w to `advantages`, and return the updated `weights` and the Jacobian under f_w."""
    scores = compatible.compute_scores(problem, policy, params, transitions)
    step_size = compatible.step(iteration)
    if compatible.normalise and not has_discrete_observations(problem):
        step_size *= compute_step_scale(jnp.asarray(scores.vector))[0]
    weights, _ = scan(
        _update_compatible_critic,
        (compatible, step_size),
        weights,
        (scores, advantages, transitions.ends_episode),
    )
    natural_gradients = compatible.get_natural_gradients(weights, params)
    if compatible.natural:
        return weights, natural_gradients

    gradients = []
    if isinstance(policy, Gibbs):
        probabilities = policy.compute_probabilities(params, problem)
        state_visits = jnp.zeros(len(probabilities)).at[transitions.state].add(1 / sample_count)
        pair_visits = state_visits[:, None] * probabilities
        for natural_gradient in natural_gradients:
            # The logits of w differ from f_w by a constant per state, which cancels in Σ ∇π f_w.
            pair_weights = pair_visits * policy.compute_logits(natural_gradient, problem)
            gradients.append(policy.sum_state_action_scores(params, problem, pair_weights))
    else:
        for natural_gradient in natural_gradients:
            fitted_advantages = jnp.sum(jnp.squeeze(scores.vector, 2) * natural_gradient, axis=1)
            step_weights = fitted_advantages / sample_count
            gradients.append(policy.sum_scores(params, problem, transitions, step_weights))
    return weights, Moments(*gradients)


def _update_compatible_critic(
    constants: tuple[CompatibleCritic, Array],
    weights: LinearWeights,
    inputs: tuple[SparseFeatures, Moments, Array],
) -> tuple[LinearWeights, None]:
    compatible, step_size = constants
    score, advantages, is_last = inputs
    return compatible.update(weights, score, advantages, is_last, step_size), None
