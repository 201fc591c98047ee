"""Optimal execution: selling a block of shares against price impact (Almgren and Chriss 2000)."""

from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
from annotated_types import Ge, Le
from jax.tree_util import Partial
from jaxtyping import Array

from jaxrisk.core.ranges import NonNegative, Positive
from jaxrisk.core.types import Numeric
from jaxrisk.envs.simulator import Simulator
from jaxrisk.envs.spaces import Box
from jaxrisk.problems.from_functions import simulator


class ExecutionParams(NamedTuple):
    """The arguments of `execution` that are traced, and so can be swept without recompilation."""

    volatility: float
    half_spread: float
    permanent_impact: float
    temporary_impact: float
    steps: int
    time_step: float


class ExecutionState(NamedTuple):
    """The number of steps so far, the unsold shares, and the price minus the initial price."""

    time: Numeric
    inventory: Numeric
    price_change: Numeric


def execution(
    shares: Positive = 1e6,
    volatility: NonNegative = 0.95,
    half_spread: NonNegative = 0.0625,
    permanent_impact: NonNegative = 2.5e-7,
    temporary_impact: NonNegative = 2.5e-6,
    steps: Annotated[int, Ge(1), Le(10_000)] = 10,
    time_step: Positive = 0.5,
) -> Simulator:
    """Sell a block of shares. The return is minus the implementation shortfall.

    The action is the fraction of the inventory to sell. The last step sells the rest.

    Args:
      shares: The initial inventory.
      volatility: The standard deviation of the price change per square root of a unit of time.
      half_spread: The fixed cost per share.
      permanent_impact: The fall in the price per share sold.
      temporary_impact: The cost per share, per unit of the rate of selling.
      steps: The number of sales.
      time_step: The time between sales.
    """
    params = ExecutionParams(
        volatility, half_spread, permanent_impact, temporary_impact, steps, time_step
    )
    return simulator(
        Partial(_reset, shares),
        Partial(_step, params),
        actions=Box(0.0, 1.0),
        horizon=steps,
        noise=_sample_noise,
    )


def _reset(shares: float, key: Array) -> ExecutionState:
    return ExecutionState(0, shares, 0.0)


def _sample_noise(key: Array, count: int) -> Array:
    return jax.random.normal(key, (count,))


def _step(
    params: ExecutionParams, state: ExecutionState, fraction: Array, noise: Array
) -> tuple[ExecutionState, Array, Array]:
    is_last = state.time + 1 >= params.steps
    sold = jnp.where(is_last, 1.0, fraction) * state.inventory
    inventory = state.inventory - sold
    move = params.volatility * jnp.sqrt(params.time_step) * noise - params.permanent_impact * sold
    cost = sold * (params.half_spread + params.temporary_impact * sold / params.time_step)
    next_state = ExecutionState(state.time + 1, inventory, state.price_change + move)
    return next_state, inventory * move - cost, is_last
