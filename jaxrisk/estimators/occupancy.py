"""State occupancies, which turn per-state TD errors into gradients of the return's moments.

Conditional on the state, the TD errors δ and ε of the mean V and the variance Λ are independent of
the past. The sums of `ScoreFunctionEstimator` therefore factorize:

    ∂V / ∂π(a|s) = d₁(s) δ(s, a)        ∂Λ / ∂π(a|s) = d₂(s) ε(s, a) + 2 m(s) δ(s, a)

The occupancies d₁, d₂ and m are the expected sums of γᵗ, γ²ᵗ and γᵗ M_t over an episode's visits to
the state s, where M_t is the martingale of `episode_statistics`.
"""

from typing import NamedTuple

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from jaxrisk.backends.scan import scatter_add
from jaxrisk.core.moments import Moments
from jaxrisk.estimators.episode_statistics import EpisodeStatistics, StepWeights

UNIFORM_OCCUPANCY = 0.01
"""The total occupancy added uniformly to the states, so that unvisited states have a gradient."""
OCCUPANCY_STEP_SIZE = 0.3
"""The step size of the moving averages. It is large to track a changing policy."""


class Occupancies(NamedTuple):
    """Moving averages of d₁, d₂ and m."""

    discounted: Float[Array, " states"]
    doubly_discounted: Float[Array, " states"]
    martingale: Float[Array, " states"]

    @classmethod
    def zeros(cls, state_count: int) -> "Occupancies":
        """Create the occupancies before the first rollout."""
        return cls(*jnp.zeros((3, state_count)))

    @property
    def mean_weights(self) -> Float[Array, " states"]:
        """d₁ with the uniform occupancy added, which makes it positive."""
        return self.discounted + UNIFORM_OCCUPANCY / len(self.discounted)

    def update(
        self, states: Array, weights: StepWeights, statistics: EpisodeStatistics
    ) -> "Occupancies":
        """Add the visits to `states` of the rollout that `statistics` was last updated with."""
        martingale = weights.martingale - weights.martingale_baseline
        factors = [jnp.ones_like(weights.discount), weights.discount, martingale]
        terms = weights.importance[:, None] * jnp.stack(factors, axis=1)
        sums = scatter_add(jnp.zeros((len(self.discounted), 3)), states, terms)
        sample = Occupancies(*(sums.T / statistics.episode_count))
        return optax.incremental_update(sample, self, OCCUPANCY_STEP_SIZE)

    def weight_errors(self, errors: Moments) -> Moments:
        """Return d₁ δ and d₂ ε + 2 m δ, for `errors` δ and ε of shape [..., states]."""
        # The uniform occupancy added to d₂ is a third of that added to d₁, a heuristic choice.
        variance_weights = self.doubly_discounted + UNIFORM_OCCUPANCY / (3 * len(self.discounted))
        return Moments(
            self.mean_weights * errors.mean,
            variance_weights * errors.variance + 2 * self.martingale * errors.mean,
        )
