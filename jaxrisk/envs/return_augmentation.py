"""State augmentation with the accumulated return, on which tail-optimal policies depend.

Throughout, γ is the discount factor, t the time step, and γᵗ the discount weight of its reward.
"""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from annotated_types import Ge, Le
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike

from jaxrisk.backends.indexing import INDEX_DTYPE
from jaxrisk.core.ranges import Finite, Positive, PositiveFraction
from jaxrisk.core.settings import validate_value
from jaxrisk.core.struct import pytree_dataclass, static_field
from jaxrisk.core.types import EnvNoise, EnvState, Numeric
from jaxrisk.envs.protocol import (
    AnyOutcome,
    Problem,
    ProblemWrapper,
    check_is_problem,
    has_discrete_observations,
)
from jaxrisk.measures import CVaR

LevelCount = Annotated[int, Ge(1), Le(1023)]

SOFTSIGN_SCALE = 2.0
"""The normalized surplus that maps halfway between the middle level and the highest one."""
MIN_DISCOUNT_WEIGHT = 1e-6
"""The lower bound on γᵗ in an augmented state."""
MIN_REWARD_DIVISOR = 1e-4
"""The lower bound on γᵗ when a reward is divided by it.

Below it, float32 cannot resolve a change in the return.
"""


class AugmentedState(NamedTuple):
    """The state of a `ReturnAugmentedEnv`.

    Attributes:
      state: The inner problem's state.
      earned: The discounted return accumulated so far.
      weight: The discount weight γᵗ of the next reward, at least `MIN_DISCOUNT_WEIGHT`.
    """

    state: EnvState
    earned: Array
    weight: Array


@pytree_dataclass
class ReturnAugmentedEnv(ProblemWrapper):
    """A problem whose observations include the surplus of the return over a threshold ν.

    With f = `problem.remaining(state)`:

        projected return   = earned + γᵗ f ν
        normalized surplus = (projected return − ν) / (spread γᵗ)

    Discrete observations include the surplus as one of `levels` bins, and feature vectors as one
    more feature.

    Attributes:
      problem: The inner problem.
      threshold: The threshold ν on the return G.
      spread: The unit of the normalized surplus.
      levels: The number of surplus bins for every discrete state.
      utility: An optional utility function u. It replaces every reward with the change in u of the
        projected return, divided by γᵗ, so that the return becomes u(G) − u(ν). A risk-neutral
        learner then maximizes the expected utility. None leaves the rewards unchanged.
    """

    problem: Any
    threshold: float
    spread: float
    levels: int = static_field()
    utility: Callable[[Array], Array] | None = None

    @property
    def action_mask(self) -> Any:
        mask = self.problem.action_mask
        return None if mask is None else mask.repeat(self.levels, axis=0)

    def with_discount(self, discount: float) -> Self:
        return dataclasses.replace(self, problem=self.problem.with_discount(discount))

    def reset(self, key: Array, count: int) -> AugmentedState:
        return AugmentedState(self.problem.reset(key, count), jnp.zeros(count), jnp.ones(count))

    def noise(self, key: Array, count: int) -> tuple[EnvNoise, Array | None]:
        rounding_key, inner_key = jax.random.split(key)
        uniform = jax.random.uniform(rounding_key, (count,)) if self._uses_rounding else None
        return self.problem.noise(inner_key, count), uniform

    def step(self, state: AugmentedState, action: Array, noise: EnvNoise) -> AnyOutcome:
        inner_noise, uniform = noise
        outcome = self.problem.step(state.state, action, inner_noise)
        inner_state, reward, terminal, *_ = outcome
        weight = jnp.maximum(state.weight * self.problem.discount, MIN_DISCOUNT_WEIGHT)
        next_state = AugmentedState(inner_state, state.earned + state.weight * reward, weight)
        if self.utility is not None:
            next_return = jnp.where(terminal, next_state.earned, self.project_return(next_state))
            utility_gain = self.utility(next_return) - self.utility(self.project_return(state))
            reward = utility_gain / jnp.maximum(state.weight, MIN_REWARD_DIVISOR)
        if self._uses_rounding:
            next_state = self._round_surplus(next_state, uniform)
        return outcome._replace(next_state=next_state, reward=reward)

    def observe(self, state: AugmentedState) -> Array:
        observation = self.problem.observe(state.state)
        squashed_surplus = _apply_softsign(self._compute_surplus(state))
        if not has_discrete_observations(self.problem):
            # The factor 3 is a scale choice, which puts the feature in (−3, 3).
            return jnp.append(observation, 3 * squashed_surplus)
        level = ((squashed_surplus + 1) * (self.levels / 2)).astype(INDEX_DTYPE)
        return observation * self.levels + jnp.minimum(level, self.levels - 1)

    def wrap_state(self, state: EnvState, time: ArrayLike, earned: ArrayLike) -> AugmentedState:
        """Augment an inner state that was reached after `time` steps with the return `earned`."""
        weight = jnp.maximum(jnp.asarray(self.discount, float) ** time, MIN_DISCOUNT_WEIGHT)
        return AugmentedState(state, jnp.asarray(earned, float), weight)

    def compute_level_edges(self) -> np.ndarray:
        """Compute the normalized surpluses that separate adjacent levels, shape [levels − 1]."""
        return self._convert_level_to_surplus(np.arange(1, self.levels))

    @property
    def _uses_rounding(self) -> bool:
        return (
            self.utility is not None and has_discrete_observations(self.problem) and self.levels > 1
        )

    def _round_surplus(self, state: AugmentedState, uniform: Array) -> AugmentedState:
        """Round the surplus stochastically, and without bias, to the center of a level.

        This makes discrete observations Markov. Without it, a tabular critic could not detect a
        slow drift within a level. A surplus beyond the outermost centers is left unchanged.
        """
        surplus = self._compute_surplus(state)
        # Level k spans [k, k + 1) in fractional levels, so its center is k + 0.5.
        lower_center = jnp.floor((_apply_softsign(surplus) + 1) * (self.levels / 2) - 0.5) + 0.5
        low = self._convert_level_to_surplus(lower_center)
        high = self._convert_level_to_surplus(lower_center + 1)
        change = jnp.where(uniform * (high - low) < surplus - low, high, low) - surplus
        is_inside = (lower_center > 0) & (lower_center + 1 < self.levels)
        return state._replace(earned=state.earned + is_inside * change * self.spread * state.weight)

    def _convert_level_to_surplus(self, level: Numeric) -> Numeric:
        """Return the normalized surplus at a fractional level between 0 and `levels`."""
        squashed_surplus = level * (2 / self.levels) - 1
        return SOFTSIGN_SCALE * squashed_surplus / (1 - abs(squashed_surplus))

    def _compute_surplus(self, state: AugmentedState) -> Array:
        return (self.project_return(state) - self.threshold) / (self.spread * state.weight)

    def project_return(self, state: AugmentedState) -> Array:
        """Compute the projected return, assuming a future return of `remaining * threshold`."""
        return state.earned + state.weight * self.remaining(state) * self.threshold


def _apply_softsign(surplus: Array) -> Array:
    """Map the normalized surplus monotonically into (−1, 1)."""
    return surplus / (SOFTSIGN_SCALE + jnp.abs(surplus))


def with_threshold(
    problem: Problem, threshold: float, spread: float, tail: float | None = None, levels: int = 31
) -> ReturnAugmentedEnv:
    """Augment a problem's state with the surplus of its accumulated return over a threshold.

    Args:
      problem: The problem to augment.
      threshold: The threshold ν on the return G.
      spread: The unit of the surplus, which should be close to the standard deviation of G.
      tail: The tail probability of a CVaR, in (0, 1]. It changes the rewards so that the return is
        −(ν − G)₊ / tail, whose mean is at most CVaR − ν. None leaves the rewards unchanged.
      levels: The number of surplus bins for every discrete state, from 1 to 1,023. A problem with
        linear `features` always has one bin.

    Returns:
      The augmented problem. A discrete observation is `state * levels + level`, and a feature
      vector has one more element.

    Raises:
      InputError: If `problem` is not a problem, or another argument is out of range.
    """
    check_is_problem(problem)
    threshold = validate_value("threshold", Finite, threshold)
    spread = validate_value("spread", Positive, spread)
    levels = 1 if problem.features is not None else validate_value("levels", LevelCount, levels)
    if tail is None:
        return ReturnAugmentedEnv(problem, threshold, spread, levels)
    measure = CVaR(validate_value("tail", PositiveFraction, tail))
    utility = Partial(CVaR.utility, measure, anchor=threshold)
    return ReturnAugmentedEnv(problem, threshold, spread, levels, utility)
