"""Traffic signal control, based on the experiment of Prashanth and Ghavamzadeh (2016)."""

import math
from typing import Annotated, NamedTuple

import jax.numpy as jnp
import numpy as np
from annotated_types import Ge, Le
from jax.tree_util import Partial
from jaxtyping import Array, Float

from jaxrisk.backends.random import sample_open_uniform
from jaxrisk.core.ranges import Fraction
from jaxrisk.envs.simulator import Simulator
from jaxrisk.envs.spaces import Choices
from jaxrisk.networks.custom import Network
from jaxrisk.problems.from_functions import simulator

ArrivalRate = Annotated[float, Ge(0), Le(2)]
LaneArray = Float[Array | np.ndarray, "4 size size"]
"""A value per traffic lane, indexed by heading (east, west, south, north), row and column."""

HEADING_COUNT = 4
FEATURES_PER_LANE = 3
IS_MAIN_ROAD = np.array([True, True, False, False])[:, None, None]
COST_WEIGHTS = 0.5 * np.where(IS_MAIN_ROAD, 0.6, 0.4)
"""The cost per queued car and per step on red, by heading, as `traffic` defines it."""
QUEUE_THRESHOLDS = (6, 14)
"""The queue lengths at which a lane's congestion level rises."""
RED_TIME_THRESHOLD = 130
"""The number of steps on red at which a lane's congestion level rises."""
MAX_ARRIVALS = 12
"""The Poisson number of arrivals per lane and step is truncated at this value."""
FEATURE_SCALE = 2
"""Queue lengths and red times are divided by this value in observations."""


class TrafficState(NamedTuple):
    """The state of every lane.

    Attributes:
      queue: The number of waiting cars.
      red_time: The number of steps since the signal was last green.
    """

    queue: LaneArray
    red_time: LaneArray


def traffic(
    size: Annotated[int, Ge(1), Le(18)] = 2,
    main_rate: ArrivalRate = 0.5,
    side_rate: ArrivalRate = 0.025,
    first_queue: Annotated[int, Ge(0), Le(1000)] = 6,
    discount: Fraction = 0.9,
) -> Simulator:
    """Control the traffic signals on a grid of main roads (rows) and side roads (columns).

    In every step, every junction gives green to its main road (action 0) or its side road (action
    1). A green lane passes one car, which continues straight. The cost is half the queue lengths
    plus half the times on red, weighted by 0.6 on main roads and 0.4 on side roads.

    Args:
      size: The number of junctions along a side of the grid.
      main_rate: The mean of the Poisson number of cars that enter a main-road lane per step.
      side_rate: The mean of the Poisson number of cars that enter a side-road lane per step.
      first_queue: The initial queue length of every main-road lane. Side roads start empty.
      discount: The discount factor.
    """
    from scipy.special import pdtr  # Deferred, because SciPy is slow to import.

    arrival_rates = np.where(IS_MAIN_ROAD, main_rate, side_rate).repeat(size)
    arrival_cdf = pdtr(np.arange(MAX_ARRIVALS)[:, None], arrival_rates)
    initial_state = TrafficState(
        queue=np.tile(np.where(IS_MAIN_ROAD, float(first_queue), 0.0), (1, size, size)),
        red_time=np.zeros((HEADING_COUNT, size, size)),
    )
    return simulator(
        Partial(_reset, initial_state),
        _step,
        Partial(_compute_features, initial_state),
        actions=Choices(2, (size, size)),
        discount=discount,
        noise=Partial(_sample_arrivals, arrival_cdf),
        network=Network(_init_weights, _compute_logits, scale=1.0),
        standardize=False,
    )


def _reset(initial_state: TrafficState, key: Array) -> TrafficState:
    return initial_state


def _sample_arrivals(cdf: Float[Array, "arrivals 4*size"], key: Array, count: int) -> Array:
    """Sample the cars that enter the grid, shape [count, 4, size], by inverting their CDF."""
    uniforms = sample_open_uniform(key, (count, cdf.shape[1]))
    arrivals = sum((uniforms > cumulative for cumulative in cdf), jnp.zeros(()))
    return arrivals.reshape(count, HEADING_COUNT, -1)


def _step(state: TrafficState, action: Array, arrivals: Array) -> tuple[TrafficState, Array, bool]:
    is_green = (action == 0) == IS_MAIN_ROAD
    departures = jnp.minimum(state.queue, is_green)
    east, west, south, north = departures
    inflow = jnp.stack(
        [
            jnp.hstack([arrivals[0, :, None], east[:, :-1]]),
            jnp.hstack([west[:, 1:], arrivals[1, :, None]]),
            jnp.vstack([arrivals[2], south[:-1]]),
            jnp.vstack([north[1:], arrivals[3]]),
        ]
    )
    queue = state.queue - departures + inflow
    red_time = jnp.where(is_green, 0, state.red_time + 1)
    return TrafficState(queue, red_time), -jnp.sum(COST_WEIGHTS * (queue + red_time)), False


def _compute_features(initial_state: TrafficState, state: TrafficState) -> Array:
    """Stack every lane's congestion level, in [−1, 1], its queue length and its time on red.

    The policy reads only the congestion levels. The critic reads all three.
    """
    # The level rises by 0.4 at both queue thresholds and by 0.2 at the red time one, up to 1.
    congestion = sum(0.4 * (state.queue >= threshold) for threshold in QUEUE_THRESHOLDS)
    congestion += 0.2 * (state.red_time >= RED_TIME_THRESHOLD)
    return jnp.stack(
        [
            2 * congestion - 1,
            (state.queue - initial_state.queue) / FEATURE_SCALE,
            state.red_time / FEATURE_SCALE,
        ]
    )


def _init_weights(key: Array, observation: Array) -> LaneArray:
    size = math.isqrt(len(observation) // (FEATURES_PER_LANE * HEADING_COUNT))
    return jnp.zeros((HEADING_COUNT, size, size))


def _compute_logits(weights: LaneArray, observation: Array) -> Float[Array, "size size 2"]:
    """Compute a road's logit as the weighted sum of the congestion levels of its two lanes."""
    congestion = observation[: weights.size].reshape(weights.shape)
    east, west, south, north = weights * congestion
    return jnp.stack([east + west, south + north], axis=-1)
