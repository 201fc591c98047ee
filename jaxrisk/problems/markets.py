"""The price processes of `hedging`. Times are in years, and the interest rate is 0."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxrisk.core.types import Numeric

MAX_SWAP_POSITION = 3.0
"""The largest position in the variance swap, per unit of the spot price over the volatility."""


class Move(NamedTuple):
    """One step of a market.

    Attributes:
      next_price: The stock's next price.
      next_state: The market's next state.
      values: The price of every instrument before the step.
      gains: The change in the value of one unit of every instrument.
    """

    next_price: Array
    next_state: Numeric
    values: Array
    gains: Array


class BlackScholes(NamedTuple):
    """Driftless geometric Brownian motion, with the stock as the only instrument."""

    volatility: float
    time_step: float

    def get_position_bounds(self, spot: float) -> tuple[ArrayLike, ArrayLike]:
        return 0.0, 1.0

    def reset(self, key: Array) -> None:
        return None

    def observe(self, state: None) -> None:
        return None

    def sample_noise(self, key: Array, count: int) -> Array:
        return jax.random.normal(key, (count,))

    def step(self, price: Array, state: None, time: Array, steps: int, noise: Array) -> Move:
        std = self.volatility * jnp.sqrt(self.time_step)
        next_price = price * jnp.exp(std * noise - std**2 / 2)
        return Move(next_price, None, price, next_price - price)


class RecordedPaths(NamedTuple):
    """Recorded prices [paths, steps + 1], of which `reset` draws only the first `train_count`."""

    prices: np.ndarray
    train_count: int

    def get_position_bounds(self, spot: float) -> tuple[ArrayLike, ArrayLike]:
        return 0.0, 1.0

    def reset(self, key: Array) -> Array:
        return jax.random.randint(key, (), 0, jnp.asarray(self.train_count, jnp.int32))

    def observe(self, path_index: Array) -> None:
        return None

    def sample_noise(self, key: Array, count: int) -> Array:
        return jnp.zeros(count)

    def step(self, price: Array, path_index: Array, time: Array, steps: int, noise: Array) -> Move:
        next_price = jnp.asarray(self.prices)[path_index, time + 1]
        return Move(next_price, path_index, price, next_price - price)


class HestonNoise(NamedTuple):
    """The randomness of a step of `Heston`: a gamma, an exponential and three normal variables."""

    gamma: Array
    arrival: Array
    shifted_normal: Array
    centered_normal: Array
    price_normal: Array


class Heston(NamedTuple):
    """Heston's stochastic volatility, with the stock and a variance swap as instruments.

    The variance has its exact transition law, a Poisson mixture of gamma distributions. The price
    follows Broadie and Kaya (2006), with the variance integrated by the trapezoidal rule.
    """

    long_run_variance: float
    mean_reversion: float
    variance_volatility: float
    correlation: float
    time_step: float

    def get_position_bounds(self, spot: float) -> tuple[ArrayLike, ArrayLike]:
        max_swaps = MAX_SWAP_POSITION * spot / self.long_run_variance**0.5
        return np.array([-1, -max_swaps]), np.array([2, max_swaps])

    def reset(self, key: Array) -> Numeric:
        return self.long_run_variance

    def observe(self, variance: Array) -> Array:
        return jnp.sqrt(variance)

    def sample_noise(self, key: Array, count: int) -> HestonNoise:
        gamma_key, arrival_key, normal_key = jax.random.split(key, 3)
        shape = 2 * self.mean_reversion * self.long_run_variance / self.variance_volatility**2
        return HestonNoise(
            jax.random.gamma(gamma_key, shape, (count,)),
            jax.random.exponential(arrival_key, (count,)),
            *jax.random.normal(normal_key, (3, count)),
        )

    def step(
        self, price: Array, variance: Array, time: Array, steps: int, noise: HestonNoise
    ) -> Move:
        next_variance = self._compute_next_variance(variance, noise)
        integral = self.time_step * (variance + next_variance) / 2
        drift = self.mean_reversion * (self.long_run_variance * self.time_step - integral)
        variance_shock = (next_variance - variance - drift) / self.variance_volatility
        independent_std = jnp.sqrt((1 - self.correlation**2) * integral)
        log_return = self.correlation * variance_shock - integral / 2
        next_price = price * jnp.exp(log_return + independent_std * noise.price_normal)
        swap = self._value_swap(variance, (steps - time) * self.time_step)
        next_swap = self._value_swap(next_variance, (steps - time - 1) * self.time_step)
        gains = jnp.stack([next_price - price, integral + next_swap - swap])
        return Move(next_price, next_variance, jnp.stack([price, swap]), gains)

    def _value_swap(self, variance: Array, remaining_time: Array) -> Array:
        """Return the expected integral of the variance over the remaining time."""
        decay = -jnp.expm1(-self.mean_reversion * remaining_time) / self.mean_reversion
        return (variance - self.long_run_variance) * decay + self.long_run_variance * remaining_time

    def _compute_next_variance(self, variance: Array, noise: HestonNoise) -> Array:
        """Return scale · Gamma(shape + N) for a Poisson count N, from state-independent noise.

        N counts the arrivals of a unit-rate process up to a time that is proportional to
        `variance`. After the first arrival, Gamma(N) is half a noncentral χ² with 2 degrees.
        """
        growth = -jnp.expm1(-self.mean_reversion * self.time_step)
        scale = self.variance_volatility**2 * growth / (2 * self.mean_reversion)
        remaining = variance * (1 - growth) / scale - noise.arrival
        shifted = noise.shifted_normal + jnp.sqrt(2 * jnp.maximum(remaining, 0))
        mixture = jnp.where(remaining > 0, (shifted**2 + noise.centered_normal**2) / 2, 0)
        return scale * (noise.gamma + mixture)


Market = BlackScholes | RecordedPaths | Heston
