"""The linear TD critic of the long-run mean and variance of the per-step reward."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jaxrisk.core.moments import Moments
from jaxrisk.core.ranges import Fraction
from jaxrisk.core.struct import pytree_dataclass
from jaxrisk.critics.td import Critic
from jaxrisk.critics.weights import LinearWeights, MomentPair
from jaxrisk.envs.protocol import Problem, Transition


class AverageWeights(NamedTuple):
    """The weights of an `AverageCritic`.

    Attributes:
      differential: The weights of the differential value functions v and u.
      averages: The average reward ρ and the average squared reward η.
    """

    differential: LinearWeights
    averages: MomentPair


@pytree_dataclass
class AverageCritic(Critic):
    """The average-reward critic of RS-AC (Prashanth and Ghavamzadeh 2013).

    It learns the average reward ρ, the average squared reward η, and their differential value
    functions v and u, from the TD errors δ and ε:

        ρ += κc (r − ρ)       δ = r − ρ + v(s′) − v(s)        v += c δ f(s)
        η += κc (r² − η)      ε = r² − η + u(s′) − u(s)       u += c ε g(s)

    Attributes:
      features: The features f, shape [states, f]. If None, the critic uses the problem's features,
        or a table if the problem has none. On a simulator, f is the observation and a constant 1.
      second_features: The features g, shape [states, g]. If None, g = f.
      step: The schedule of the step size c.
      trace: The λ of TD(λ). None selects TD(0) without eligibility traces, which is faster.
      normalise: Whether to divide c by the maximum of |f|² (or of |g|²) over the states. On a
        simulator the divisor is the |f|² of the current state.
      mean_rate: κ, the step size of ρ and η as a fraction of c. The variance estimate η − ρ² is
        biased downward by the variance of ρ, which grows with κ.
    """

    mean_rate: Fraction = 0.02

    def init(self, problem: Problem) -> AverageWeights:
        """Create the initial weights.

        Args:
          problem: The problem to train on.

        Returns:
          Weights with ρ, η, v and u all 0.

        Raises:
          InputError: If the feature tables do not match the problem; see `Critic.init`.
        """
        return AverageWeights(super().init(problem), (jnp.zeros(()), jnp.zeros(())))

    def update(
        self, weights: AverageWeights, transition: Transition, step_size: ArrayLike
    ) -> AverageWeights:
        """Apply the TD update for one transition.

        Args:
          weights: The current weights, from `init` or a previous update.
          transition: One transition, without a batch axis.
          step_size: The step size c, a scalar.

        Returns:
          The updated weights.
        """
        averages, (td_error, second_td_error) = self._compute_averages_and_errors(
            weights, transition, step_size
        )
        increments = (step_size * td_error, step_size * second_td_error)
        discount = jnp.ones(())
        differential = self._apply_update(
            weights.differential, transition, increments, (discount, discount)
        )
        return AverageWeights(differential, averages)

    def compute_td_errors(
        self, weights: AverageWeights, transition: Transition, step_size: ArrayLike
    ) -> Moments:
        """Compute the TD errors of the mean and of the variance.

        Args:
          weights: The current weights.
          transition: One transition, without a batch axis.
          step_size: The step size c. The errors use ρ and η after their update with this step.

        Returns:
          The scalars δ and ε − 2ρδ.
        """
        (average_reward, _), (td_error, second_td_error) = self._compute_averages_and_errors(
            weights, transition, step_size
        )
        return Moments(td_error, second_td_error - 2 * average_reward * td_error)

    def moments(self, weights: AverageWeights, state: Array) -> Moments:
        """Return the long-run moments of the per-step reward.

        Args:
          weights: The current weights.
          state: Unused, since the long-run moments do not depend on the state.

        Returns:
          The scalars ρ and η − ρ².
        """
        average_reward, average_square = weights.averages
        return Moments(average_reward, average_square - average_reward**2)

    def _compute_averages_and_errors(
        self, weights: AverageWeights, transition: Transition, step_size: ArrayLike
    ) -> tuple[MomentPair, MomentPair]:
        """Compute the updated (ρ, η), and the TD errors (δ, ε) under those averages."""

        def update_average(
            reward: Array, average: Array, value: Array, next_value: Array
        ) -> tuple[Array, Array]:
            average += self.mean_rate * step_size * (reward - average)
            return average, reward - average + next_value - value

        values = self._predict_pair(weights.differential, transition.state)
        next_values = self._predict_pair(weights.differential, transition.next_state)
        average_reward, td_error = update_average(
            transition.reward, weights.averages[0], values[0], next_values[0]
        )
        average_square, second_td_error = update_average(
            transition.reward**2, weights.averages[1], values[1], next_values[1]
        )
        return (average_reward, average_square), (td_error, second_td_error)
