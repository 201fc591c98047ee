"""Derivatives of the inner loops, and of the rollouts and learning steps that are built on them."""

import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from example_models import make_random_mdp
from jax import lax
from jax.tree_util import Partial
from jax_helpers import jit_unoptimized

import jaxrisk
from jaxrisk import rollout
from jaxrisk.backends.indexing import read_row, write_row
from jaxrisk.backends.scan import scan, scan_linear_recurrence, scatter_add, serialize_vmap_on_cpu

# Equal to the batch size, so that a confusion of the time and batch axes changes only the values.
LENGTH = 3

TRANSFORMS = {
    "grad": lambda f: lambda x: jax.grad(f)(x[0]),
    "jvp": lambda f: lambda x: jax.jvp(f, (x[0],), (x[1],)),
    "hessian": lambda f: lambda x: jax.hessian(f)(x[0]),
    "vmap_of_grad": lambda f: jax.vmap(jax.grad(f)),
    "grad_of_jit_of_vmap": lambda f: jax.grad(lambda x: jax.jit(jax.vmap(f))(x) @ x[:, 0]),
}


def scan_with_lax(step, constants, carry, inputs, reverse):
    return lax.scan(functools.partial(step, constants), carry, inputs, reverse=reverse)


def compute_scan_loss(scan_function, x):
    """Use `x` as a constant, a carry, an input and a closure, beside integer and key leaves."""

    def step(gains, carry, inputs):
        table, index, key = carry
        key, noise_key = jax.random.split(key)
        value = jnp.sin(read_row(table, index) * read_row(gains, index) + inputs * x[0])
        table = write_row(table, index, value + jax.random.uniform(noise_key))
        return (table, (index + 1) % 2, key), (value, index)

    carry = (x**2, jnp.uint32(0), jax.random.key(0))
    (table, _, _), (values, indices) = scan_function(step, x, carry, jnp.cos(x), reverse=True)
    return table.sum() + values @ (indices + jnp.arange(LENGTH))


def assert_same_derivatives(transform, function, reference):
    batch = np.random.default_rng(0).normal(size=(LENGTH, LENGTH)).astype(np.float32)
    actual = jit_unoptimized(transform(function))(batch)
    expected = jit_unoptimized(transform(reference))(batch)
    chex.assert_trees_all_close(actual, expected, rtol=1e-5, atol=1e-5)


def assert_gradient_matches_finite_differences(function, point):
    """Compare `jax.grad` with central differences. The caller must enable float64."""
    step_size = 1e-6
    value_and_grad = jit_unoptimized(jax.value_and_grad(function))
    _, gradient = value_and_grad(point)
    expected = [
        (value_and_grad(point + offset)[0] - value_and_grad(point - offset)[0]) / (2 * step_size)
        for offset in step_size * np.eye(len(point))
    ]
    assert np.abs(expected).min() > 1e-6
    np.testing.assert_allclose(gradient, expected, rtol=1e-4, atol=1e-8)


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_scan_derivatives_match_lax_scan(transform):
    assert_same_derivatives(
        TRANSFORMS[transform],
        functools.partial(compute_scan_loss, scan),
        functools.partial(compute_scan_loss, scan_with_lax),
    )


def test_scan_ignores_infinite_derivatives_of_unperturbed_operands():
    def step(zero, total, x):
        return total + x + jnp.sqrt(zero), None

    def compute_total(inputs):
        return scan(step, jnp.zeros(()), 0.0, inputs)[0]

    _, tangent = jax.jvp(compute_total, (jnp.ones(LENGTH),), (jnp.ones(LENGTH),))
    assert tangent == LENGTH


@pytest.mark.parametrize("transform", ["jvp", "vmap_of_grad", "grad_of_jit_of_vmap"])
def test_recurrence_scatter_and_serialized_derivatives_match_plain_jax(transform):
    indices = np.array([1, 0, 1])

    def compute_loss(x):
        values = scan_linear_recurrence(x, jnp.sin(x), x[0])
        totals = scatter_add(x[:2], indices, values)
        return serialize_vmap_on_cpu(lambda y: y @ y * x[1])(totals)

    def compute_reference_loss(x):
        value = x[0]
        totals = x[:2]
        for time, index in enumerate(indices):
            value = x[time] * value + jnp.sin(x[time])
            totals = totals.at[index].add(value)
        return totals @ totals * x[1]

    assert_same_derivatives(TRANSFORMS[transform], compute_loss, compute_reference_loss)


def step_linear_system(decay, state, action, key):
    next_state = decay * state + 0.3 * action + 0.1 * jax.random.normal(key)
    return next_state, -(next_state**2), False


def build_simulator(step):
    return jaxrisk.simulator(
        jax.random.normal, step, actions=jaxrisk.Box(-9.0, 9.0), discount=0.8, standardize=False
    )


def test_collect_trajectory_gradient_matches_finite_differences(float64):
    policy = jaxrisk.NetworkPolicy(jaxrisk.MLP(layers=0))

    def compute_total_reward(point):
        # The simulator closes over its parameter.
        problem = build_simulator(lambda *args: step_linear_system(point[0], *args))
        noise = rollout.draw_noise(problem, policy, jax.random.key(0), 16, 0.1)
        result = rollout.collect_trajectory(
            problem, policy, point[1:], noise.initial_state, noise, 0.0
        )
        return result.transitions.reward.sum()

    assert_gradient_matches_finite_differences(compute_total_reward, np.array([0.7, -0.2, 0.1, -4]))


def build_table_with_scaled_rewards(scale):
    mdp = make_random_mdp(0)
    return dataclasses.replace(mdp, reward=scale * mdp.reward)


def build_simulator_with_decay(decay):
    return build_simulator(Partial(step_linear_system, decay))


@pytest.mark.parametrize("preset", [jaxrisk.spsa, jaxrisk.score])
@pytest.mark.parametrize(
    "build_problem", [build_table_with_scaled_rewards, build_simulator_with_decay]
)
def test_step_gradient_matches_finite_differences(float64, preset, build_problem):
    algorithm = jaxrisk.configure(preset(1.0), {"gradient.rollout_length": 16})
    if preset is jaxrisk.spsa:
        # Directions of ±1 can cancel to a rounding error, at which Adam is discontinuous.
        algorithm = jaxrisk.configure(algorithm, {"gradient.distribution": "gaussian"})

    def compute_loss(point):
        step_scale, max_variance, problem_parameter = point
        settings = {"actor.step.scale": step_scale, "risk.max_variance": max_variance}
        configured = jaxrisk.configure(algorithm, settings)
        problem = build_problem(problem_parameter)
        initial_state = jaxrisk.init(configured, problem, jax.random.key(0))
        state, info = lax.scan(
            lambda state, _: jaxrisk.step(configured, problem, state), initial_state, length=3
        )
        return jnp.sin(state.params + 1).sum() + info.mean.sum() + info.multiplier.sum()

    assert_gradient_matches_finite_differences(compute_loss, np.array([0.05, 0.5, 0.7]))


@pytest.mark.parametrize(
    ("low", "high", "expected"), [(-4, 4, 4), (0, np.inf, 1), (-np.inf, np.inf, 1)]
)
def test_box_action_gradient_is_finite_for_any_bounds(low, high, expected):
    assert jax.grad(jaxrisk.Box(low, high).convert_action)(0.5) == expected
