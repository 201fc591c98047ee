"""A portfolio of a liquid and a defaultable illiquid asset (Tamar et al. 2012; Xie et al. 2018)."""

from typing import Annotated, NamedTuple

import jax.numpy as jnp
import numpy as np
from annotated_types import Ge, Le
from jax.tree_util import Partial
from jaxtyping import Array

from jaxrisk.backends.random import sample_open_uniform
from jaxrisk.core.ranges import Fraction, Positive
from jaxrisk.core.types import Numeric
from jaxrisk.envs.simulator import Simulator
from jaxrisk.problems.from_functions import simulator

HORIZON = 50


class MarketParams(NamedTuple):
    """The arguments of `portfolio` that are traced, and so can be swept without recompilation."""

    liquid_rate: float
    low_rate: float
    high_rate: float
    switch_probability: float
    default_probability: float
    stake: float


class PortfolioState(NamedTuple):
    """The holdings, as fractions of the total wealth, and the interest rate regime.

    Attributes:
      liquid: The liquid holding.
      principal: The illiquid holdings at cost, in order of maturity, shape [maturity].
      payout: The illiquid holdings' payments at maturity if they do not default, shape [maturity].
      is_high_rate: Whether a new investment earns the high rate.
    """

    liquid: Numeric
    principal: Numeric
    payout: Numeric
    is_high_rate: Numeric


def portfolio(
    liquid_rate: Positive = 1.001,
    low_rate: Positive = 1.1,
    high_rate: Positive = 2.0,
    switch: Fraction = 0.1,
    default: Fraction = 0.05,
    stake: Annotated[float, Ge(0.01), Le(0.99)] = 0.2,
    maturity: Annotated[int, Ge(1), Le(HORIZON)] = 4,
    discount: Fraction = 1.0,
) -> Simulator:
    """For 50 steps, wait or invest a fraction of the wealth in an asset that can default.

    Action 0 waits and action 1 invests. An investment earns the rate in effect when it is made,
    which is initially the low rate. Investing has no effect unless the liquid holding exceeds
    `stake`. The reward is the logarithm of the growth in wealth.

    Args:
      liquid_rate: The gross return of the liquid asset per step.
      low_rate: The gross return of the illiquid asset at maturity, in the low regime.
      high_rate: The gross return of the illiquid asset at maturity, in the high regime.
      switch: The probability per step that the regime changes.
      default: The probability that an investment pays nothing at maturity.
      stake: The fraction of the wealth that one investment takes.
      maturity: The number of steps until an investment pays out.
      discount: The discount factor.
    """
    market = MarketParams(liquid_rate, low_rate, high_rate, switch, default, stake)
    initial_state = PortfolioState(1.0, np.zeros(maturity), np.zeros(maturity), False)
    return simulator(
        Partial(_reset, initial_state),
        Partial(_step, market),
        actions=2,
        discount=discount,
        horizon=HORIZON,
        noise=_sample_noise,
    )


def _reset(initial_state: PortfolioState, key: Array) -> PortfolioState:
    return initial_state


def _sample_noise(key: Array, count: int) -> Array:
    """Sample two uniform numbers per step, which decide a default and a regime change."""
    return sample_open_uniform(key, (count, 2))


def _step(
    market: MarketParams, state: PortfolioState, action: Array, uniforms: Array
) -> tuple[PortfolioState, Array, bool]:
    # The inequality is strict, so that defaults can never reduce the wealth to 0.
    investment = market.stake * action * (state.liquid > market.stake)
    rate = jnp.where(state.is_high_rate, market.high_rate, market.low_rate)
    principal = jnp.append(state.principal, investment)
    payout = jnp.append(state.payout, investment * rate)
    liquid = (state.liquid - investment) * market.liquid_rate
    liquid += payout[0] * (uniforms[0] >= market.default_probability)
    wealth = liquid + principal[1:].sum()
    is_high_rate = jnp.logical_xor(state.is_high_rate, uniforms[1] < market.switch_probability)
    next_state = PortfolioState(
        liquid / wealth, principal[1:] / wealth, payout[1:] / wealth, is_high_rate
    )
    return next_state, jnp.log(wealth), False
