"""The linear TD critic of the mean and the variance of the return."""

import dataclasses
from typing import Self

from jaxtyping import Array, ArrayLike

from jaxrisk.core.moments import Moments
from jaxrisk.core.struct import pytree_dataclass, static_field
from jaxrisk.critics.td import Critic
from jaxrisk.critics.weights import LinearWeights
from jaxrisk.envs.protocol import Problem, Transition, has_discrete_observations


@pytree_dataclass
class VarianceCritic(Critic):
    """A linear TD critic of the return's mean and variance (Prashanth and Ghavamzadeh 2013).

    It learns the mean V(s) = v · f(s) and the second moment U(s) = u · g(s):

        δ = r + γ V(s′) − V(s)                       v += c δ f(s)
        ε = r² + 2γ r V(s′) + γ² U(s′) − U(s)        u += c ε g(s)

    δ and ε are the TD errors, and v and u are the weights. With eligibility traces z, f is replaced
    by z ← γλ z + f, and g by z ← γ²λ z + g.

    A table without traces stores the variance Λ = U − V² instead of U, and applies the equivalent
    update Λ(s) += c ((1 − c) δ² + γ² Λ(s′) − Λ(s)). This avoids cancellation when the mean is
    large relative to the standard deviation.

    Attributes:
      features: The features f, shape [states, f]. If None, the critic uses the problem's features,
        or a table if the problem has none. On a simulator, f is the observation and a constant 1.
      second_features: The features g, shape [states, g]. If None, g = f.
      step: The schedule of the step size c.
      trace: The λ of TD(λ). None selects TD(0) without eligibility traces, which is faster.
      normalise: Whether to divide c by the maximum of |f|² (or of |g|²) over the states. On a
        simulator the divisor is the |f|² of the current state.
      direct: Whether to learn Λ(s) = u · g(s) directly, with ε = δ² + γ² Λ(s′) − Λ(s) (Sherstan et
        al. 2018). `on` sets it for a simulator, since U is not linear in the features of V.
    """

    direct: bool = static_field(default=False)

    def on(self, problem: Problem) -> Self:
        """Resolve the defaults that depend on the problem.

        Args:
          problem: The problem to train on.

        Returns:
          This critic, with `direct=True` if the problem is a simulator, and otherwise with the
          problem's critic features if `features` is None.
        """
        if has_discrete_observations(problem):
            return super().on(problem)
        return dataclasses.replace(self, direct=True)

    def update(
        self, weights: LinearWeights, transition: Transition, step_size: ArrayLike
    ) -> LinearWeights:
        """Apply the TD update for one transition.

        Args:
          weights: The current weights, from `init` or a previous update.
          transition: One transition, without a batch axis.
          step_size: The step size c, a scalar.

        Returns:
          The updated weights.
        """
        reward = transition.reward
        discount = transition.discount
        value, second_value = self._predict_pair(weights, transition.state)
        next_value, next_second_value = self._predict_pair(weights, transition.next_state)
        td_error = reward + discount * next_value - value
        if self.direct:
            second_reward = td_error**2
        elif self._stores_variance:
            second_reward = (1 - step_size) * td_error**2
        else:
            second_reward = reward**2 + 2 * discount * reward * next_value
        second_td_error = second_reward + discount**2 * next_second_value - second_value
        increments = (step_size * td_error, step_size * second_td_error)
        return self._apply_update(weights, transition, increments, (discount, discount**2))

    def compute_td_errors(
        self, weights: LinearWeights, transition: Transition, step_size: ArrayLike
    ) -> Moments:
        """Compute the TD errors of the mean and of the variance.

        Args:
          weights: The current weights.
          transition: One transition, without a batch axis.
          step_size: Unused by this critic.

        Returns:
          The scalars δ and δ² + γ² Λ(s′) − Λ(s).
        """
        moments = self.moments(weights, transition.state)
        next_moments = self.moments(weights, transition.next_state)
        return compute_direct_td_errors(transition, moments, next_moments)

    def moments(self, weights: LinearWeights, state: Array) -> Moments:
        """Predict the moments of the return from one state.

        Args:
          weights: The current weights.
          state: The observation: a state index, or a simulator's feature vector.

        Returns:
          The scalars V(s) and Λ(s).
        """
        value, second_value = self._predict_pair(weights, state)
        return Moments(value, second_value if self._stores_variance else second_value - value**2)

    @property
    def _stores_variance(self) -> bool:
        """Whether the second prediction is the variance Λ rather than the second moment U."""
        return self.direct or (self.features is None and self.trace is None)


def compute_direct_td_errors(
    transition: Transition, moments: Moments, next_moments: Moments
) -> Moments:
    """Compute δ = r + γ V(s′) − V(s) and ε = δ² + γ² Λ(s′) − Λ(s)."""
    td_error = transition.reward + transition.discount * next_moments.mean - moments.mean
    variance_target = td_error**2 + transition.discount**2 * next_moments.variance
    return Moments(td_error, variance_target - moments.variance)
