"""Simulators with a known optimum or a published result, for `control.py`."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from cases import load_case

import jaxrisk

MAZE_MOVES = np.array([[1.0, 0], [-1, 0], [0, 1], [0, -1]])
MAZE_WALLS = np.ones((8, 8), bool)
MAZE_WALLS[1:7, 1:7] = False
MAZE_WALLS[3:6, 5] = MAZE_WALLS[5, 2:6] = True
GUARD_PROBABILITY = 0.2


class ControlCase(NamedTuple):
    """A problem, the keywords of its objective, and the measure of the return to report."""

    build_problem: Callable[[Path], jaxrisk.Problem]
    objective: dict
    measure: jaxrisk.measures.Measure


def build_betting(tables_directory):
    """Return the game of Mead et al. (2025): stake 0/8 to 8/8 of the wealth, six times."""

    def step(wealth, action, key):
        stake = jnp.minimum(wealth * action / 8, 256 - wealth)
        gain = jnp.where(jax.random.uniform(key) < 0.8, stake, -stake)
        return wealth + gain, gain, False

    return jaxrisk.simulator(lambda key: 16.0, step, actions=9, horizon=6)


def build_maze(tables_directory):
    """Return the guarded maze of Greenberg et al. (2022). A policy observes only its position."""

    def reset(key):
        position = jax.random.uniform(key, (2,), minval=0.6, maxval=3.6)
        return {"position": position, "time": 0, "has_met_guard": False}

    def step(state, action, key):
        move_key, guard_key = jax.random.split(key)
        start = state["position"]
        end = start + jnp.asarray(MAZE_MOVES)[action] + 0.2 * jax.random.normal(move_key, (2,))
        x, y = jnp.stack([(start + end) / 2, end]).round().astype(int).clip(0, 7).T
        is_allowed = ~jnp.asarray(MAZE_WALLS)[x, y].any()
        meets_guard = is_allowed & ((x == 5) & (y == 1)).any() & ~state["has_met_guard"]
        reaches_goal = is_allowed & (x[1] == 6) & (y[1] == 2)
        # The charge is 0 unless the guard is present, and is then exponential with mean 32.
        charge = 32 * jnp.maximum(jax.random.exponential(guard_key) + np.log(GUARD_PROBABILITY), 0)
        reward = jnp.where(reaches_goal, 16, -1 * (state["time"] < 32)) - meets_guard * charge
        next_state = {
            "position": jnp.where(is_allowed, end, start),
            "time": state["time"] + 1,
            "has_met_guard": state["has_met_guard"] | meets_guard,
        }
        return next_state, reward, reaches_goal

    return jaxrisk.simulator(reset, step, lambda state: state["position"], actions=4, horizon=160)


def build_riverswim(tables_directory):
    """Return the published table behind `jaxrisk.simulator`, with the state index as a feature."""
    mdp = jax.tree.map(jnp.asarray, load_case(tables_directory, "riverswim").problem)

    def step(state, action, noise):
        return mdp.step(state, action.astype(state.dtype), noise)

    return jaxrisk.simulator(
        lambda key: mdp.reset(key, 1)[0], step, actions=2, discount=0.98, noise=mdp.noise
    )


def build_pricing(tables_directory):
    """Return ten sales at a chosen price, each of which fails if the buyer's limit is lower."""

    def step(level, price, key):
        limit_key, level_key = jax.random.split(key)
        is_sold = price < level * jnp.exp(0.2 * jax.random.normal(limit_key))
        return jax.random.uniform(level_key, minval=1.0, maxval=2.0), is_sold * price, False

    return jaxrisk.simulator(lambda key: 1.5, step, actions=jaxrisk.Box(0.0, 3.0), horizon=10)


def load_built_in(name, tables_directory, **settings):
    return jaxrisk.load(name, **settings).problem


def make_cvar_case(build_problem, tail):
    objective = {"maximize": "cvar", "tail": tail}
    return ControlCase(build_problem, objective, jaxrisk.measures.CVaR(tail))


MEAN = jaxrisk.measures.Mean()
load_hedging = functools.partial(load_built_in, "hedging")
load_heston = functools.partial(load_hedging, market="heston", cost_rate=0.0, premium=0.0)
CASES = {
    "hedging": make_cvar_case(load_hedging, 0.1),
    "leqg": ControlCase(
        functools.partial(load_built_in, "leqg"),
        {"maximize": "entropic", "aversion": 0.5},
        jaxrisk.measures.Entropic(0.5),
    ),
    "execution": ControlCase(functools.partial(load_built_in, "execution"), {"max_std": 6e5}, MEAN),
    "betting": make_cvar_case(build_betting, 0.2),
    "riverswim": ControlCase(build_riverswim, {"max_variance": 43_000}, MEAN),
    "pricing": ControlCase(build_pricing, {}, MEAN),
    "maze": make_cvar_case(build_maze, 0.05),
    "heston-50": make_cvar_case(load_heston, 0.5),
    "heston-99": make_cvar_case(load_heston, 0.01),
    "pfhedge": make_cvar_case(
        functools.partial(
            load_hedging, spot=1.0, cost_rate=1e-4, premium=0.0, steps=20, time_step=1 / 250
        ),
        0.1,
    ),
}
