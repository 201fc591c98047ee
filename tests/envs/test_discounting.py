"""Effective horizons, on the host and under `jit`."""

import math

import jax
import pytest

import jaxrisk
from jaxrisk.envs.discounting import compute_decay_steps, compute_effective_horizon


@pytest.mark.parametrize(("discount", "expected"), [(0.5, 10), (0.99, 688), (1.0, math.inf)])
def test_compute_decay_steps_agrees_between_numpy_and_jit(discount, expected):
    assert compute_decay_steps(discount, 1e-3) == expected
    assert jax.jit(compute_decay_steps, static_argnums=1)(discount, 1e-3) == expected


@pytest.mark.parametrize(
    ("discount", "horizon", "expected"),
    [(0.0, None, 1), (0.5, 20, 10), (0.5, 4, 4), (1.0, 4, 4), (1.0, None, math.inf)],
)
def test_compute_effective_horizon_is_capped_at_the_horizon(discount, horizon, expected):
    problem = jaxrisk.load("gamble", discount=discount, horizon=horizon).problem
    actual = compute_effective_horizon(problem, 1e-3)
    assert actual == expected
    assert type(actual) is type(expected)
