"""Hedging a short European call in discrete time, with proportional costs (Buehler et al. 2019)."""

import dataclasses
import math
from statistics import NormalDist
from typing import Annotated, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from annotated_types import Ge, Gt, Le
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike

from jaxrisk.core.errors import InputError, wrap_user_errors
from jaxrisk.core.ranges import Finite, NonNegative, Positive
from jaxrisk.core.types import ArrayTree, EnvNoise, Numeric
from jaxrisk.envs.simulator import HeldOutStates, Simulator
from jaxrisk.envs.spaces import Box
from jaxrisk.problems.from_functions import simulator
from jaxrisk.problems.markets import BlackScholes, Heston, Market, RecordedPaths

StepCount = Annotated[int, Ge(1), Le(10_000)]

MIN_HELD_OUT_PATHS = 50
"""With fewer paths, a confidence interval of a tail would be meaningless."""


class Contract(NamedTuple):
    """The option and the trading terms. `hedging` documents the fields."""

    strike: float
    cost_rate: float
    premium: float
    steps: int


class HedgingState(NamedTuple):
    """The state of `hedging`.

    Attributes:
      time: The number of steps so far.
      price: The stock's price.
      position: The holding before this step's trade. Under Heston's model it has two elements.
      market: The variance under Heston's model, the index of a recorded path, or None.
    """

    time: Numeric
    price: Numeric
    position: Numeric
    market: Numeric


def hedging(
    market: Literal["black-scholes", "heston"] = "black-scholes",
    paths: Numeric = None,
    held_out: Annotated[float, Gt(0), Le(0.8)] = 0.4,
    spot: Positive = 100.0,
    strike: Positive | None = None,
    volatility: Positive = 0.2,
    cost_rate: NonNegative = 0.005,
    premium: Finite | None = None,
    steps: StepCount = 30,
    time_step: Positive = 1 / 365,
    mean_reversion: Positive = 1.0,
    variance_volatility: Positive = 2.0,
    correlation: Annotated[float, Ge(-1), Le(1)] = -0.7,
) -> Simulator:
    """Sell a call option, and trade the stock to hedge it. The return is the profit.

    The action is the new holding: from 0 to 1 shares or, under Heston's model, the pair of −1 to 2
    shares and a position in a variance swap. The state is a `HedgingState`.

    Args:
      market: The model of the price, unless `paths` is given. The interest rate is 0.
      paths: Recorded prices, shape [paths, `steps` + 1], or one series that is cut into consecutive
        paths. Every path is rescaled to start at `spot`. In `load` it may be a file.
      held_out: The final fraction of `paths` that training never uses. `solve` selects its policy
        on the first half of these, and every reported statistic comes from the second half.
      spot: The initial price.
      strike: The strike price; by default `spot`.
      volatility: The annual volatility. Its square is Heston's initial and long-run variance.
      cost_rate: The cost of a trade as a fraction of its value. The final holding is not sold.
      premium: The price that the option is sold for; by default its Black-Scholes price.
      steps: The number of trades until the option expires.
      time_step: The time between trades, in years.
      mean_reversion: The rate at which Heston's variance reverts.
      variance_volatility: The volatility of Heston's variance.
      correlation: The correlation of Heston's variance with the price.
    """
    strike = strike or spot
    if premium is None:
        premium = _compute_call_price(spot, strike, volatility * math.sqrt(steps * time_step))
    model: Market = BlackScholes(volatility, time_step)
    held_out_indices = None
    if paths is not None:
        if market != "black-scholes":
            raise InputError(f"pass either paths or market, not both; got market={market!r}")
        prices = _validate_paths(paths, steps)
        train_count, held_out_indices = _split_paths(len(prices), held_out)
        model = RecordedPaths(spot * prices / prices[:, :1], train_count)
    elif market == "heston":
        model = Heston(volatility**2, mean_reversion, variance_volatility, correlation, time_step)
    low, high = model.get_position_bounds(spot)
    initial_state = HedgingState(0, spot, np.zeros(np.shape(low)), None)
    problem = simulator(
        Partial(_reset, model, initial_state),
        Partial(_step, model, Contract(strike, cost_rate, premium, steps)),
        Partial(_observe, model),
        actions=Box(low, high),
        horizon=steps,
        noise=Partial(type(model).sample_noise, model),
    )
    if held_out_indices is None:
        return problem
    start_path = jax.vmap(lambda index: initial_state._replace(market=index))
    states = HeldOutStates(*(jax.device_get(start_path(part)) for part in held_out_indices))
    return dataclasses.replace(problem, held_out=states)


def _compute_call_price(spot: float, strike: float, total_std: float) -> float:
    d1 = math.log(spot / strike) / total_std + total_std / 2
    return spot * NormalDist().cdf(d1) - strike * NormalDist().cdf(d1 - total_std)


def _validate_paths(paths: ArrayLike, steps: int) -> np.ndarray:
    """Return positive prices of shape [paths, steps + 1]."""
    with wrap_user_errors("converting paths to an array of numbers"):
        prices = np.asarray(paths, float)
    is_valid = np.isfinite(prices) & (prices > 0)
    if not is_valid.all():
        raise InputError(f"paths must hold positive prices; got {prices[~is_valid][0]}")
    if prices.ndim == 1:
        # Consecutive paths share a price, but no price change.
        starts = np.arange(0, len(prices) - steps, steps)
        return prices[starts[:, None] + np.arange(steps + 1)]
    if prices.ndim != 2 or prices.shape[1] != steps + 1:
        raise InputError(
            f"every path needs steps + 1 = {steps + 1} prices, but paths has the shape "
            f"{prices.shape}; set steps to one less than the length of a path"
        )
    return prices


def _split_paths(path_count: int, held_out: float) -> tuple[int, list[np.ndarray]]:
    """Return the number of training paths, and the indices of the validation and test paths."""
    part_size = int(held_out * path_count / 2)
    if part_size < MIN_HELD_OUT_PATHS:
        minimum = math.ceil(2 * MIN_HELD_OUT_PATHS / held_out)
        raise InputError(
            f"with held_out={held_out:g}, at least {minimum:,} paths are needed; "
            f"got {path_count:,}. Give more prices, or lower steps"
        )
    train_count = path_count - 2 * part_size
    return train_count, np.split(np.arange(train_count, path_count), 2)


def _reset(model: Market, initial_state: HedgingState, key: Array) -> HedgingState:
    return initial_state._replace(market=model.reset(key))


def _observe(model: Market, state: HedgingState) -> ArrayTree:
    return state.price, state.position, model.observe(state.market)


def _step(
    model: Market, contract: Contract, state: HedgingState, position: Array, noise: EnvNoise
) -> tuple[HedgingState, Array, Array]:
    move = model.step(state.price, state.market, state.time, contract.steps, noise)
    cost = contract.cost_rate * move.values * jnp.abs(position - state.position)
    is_last = state.time + 1 >= contract.steps
    settlement = contract.premium - jnp.maximum(move.next_price - contract.strike, 0)
    reward = jnp.sum(position * move.gains - cost) + jnp.where(is_last, settlement, 0)
    return HedgingState(state.time + 1, move.next_price, position, move.next_state), reward, is_last
