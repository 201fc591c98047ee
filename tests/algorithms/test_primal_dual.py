"""Tests of the primal-dual learner: its multiplier, its components and its divergence handling."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from example_models import GAMBLE_OPTIMAL_PROBABILITY, make_random_mdp
from jax_helpers import jit_unoptimized

import jaxrisk

KEY = jax.random.key(0)
GAMBLE = jaxrisk.load("gamble").problem


def compute_risky_probability(params):
    """Return the probability of the gamble's risky action under the logits `params`."""
    return jax.nn.sigmoid(params[..., 0, 1] - params[..., 0, 0])


def compute_gamble_moments(params):
    probability = compute_risky_probability(params)
    return jaxrisk.Moments(1 + probability, 5 * probability - probability**2)


def test_augmented_lagrangian_converges_where_plain_lagrangian_cycles():
    objective = jaxrisk.VarianceLimit(2.0)
    actor = jaxrisk.Actor(jaxrisk.Schedule(0.1), "sgd", reach=np.inf)

    def compute_late_variances(penalty):
        dual = jaxrisk.Multiplier(jaxrisk.Schedule(0.01), penalty=penalty)

        def run_iteration(carry, iteration):
            actor_state, multiplier = carry
            moments = compute_gamble_moments(actor_state.params)
            jacobian = jax.jacrev(compute_gamble_moments)(actor_state.params)
            excess = dual.excess(objective, moments, iteration)
            gradient = jaxrisk.ascent(objective, dual.price(multiplier, excess), moments, jacobian)
            actor_state = actor.update(actor_state, gradient, iteration)
            multiplier = dual.update(objective, multiplier, excess, iteration)
            return (actor_state, multiplier), moments.variance

        initial_carry = actor.init(jnp.zeros((1, 2))), jnp.zeros(())
        _, variances = jax.lax.scan(run_iteration, initial_carry, jnp.arange(20_000))
        return variances[10_000:]

    plain, augmented = jax.vmap(compute_late_variances)(jnp.array([0.0, 1.0]))
    assert plain.max() - plain.min() > 2
    np.testing.assert_allclose(augmented, 2, atol=1e-3)


def test_multiplier_stays_zero_without_constraint():
    state, history = jaxrisk.train(jaxrisk.spsa(), GAMBLE, KEY)
    assert compute_risky_probability(state.params) > 0.999
    assert not history.multiplier.any()


@pytest.mark.parametrize(("scale", "shift"), [(1e-6, 0), (1e6, 0), (1, -1e4)])
def test_algorithm_is_invariant_to_reward_scale_and_shift(scale, shift):
    rewards = np.array([1, 0, 4]) * scale + shift
    problem = jaxrisk.from_outcomes(0, [0, 1, 1], 1, [1, 0.5, 0.5], rewards, discount=1)
    state, _ = jaxrisk.train(jaxrisk.spsa(2 * scale**2), problem, KEY)
    probability = compute_risky_probability(state.params)
    assert probability == pytest.approx(GAMBLE_OPTIMAL_PROBABILITY, abs=0.02)


def test_algorithm_solves_gamble_with_linear_features():
    policy = jaxrisk.Gibbs(np.array([[[0], [1]], [[0], [0]]]))
    critic = jaxrisk.VarianceCritic(np.array([[30], [0]]), np.array([[0.1, 0.2], [0, 0]]))
    results = jaxrisk.sweep(jaxrisk.spsa(2, policy=policy, critic=critic), GAMBLE, seeds=8)
    assert results["policy"].dims == ("seed", "parameter")
    assert results["mean"].mean() == pytest.approx(1 + GAMBLE_OPTIMAL_PROBABILITY, abs=0.02)


def test_algorithm_escapes_undiscounted_self_loop():
    # In both states, action 0 stays and action 1 advances. Every step costs 1.
    problem = jaxrisk.from_outcomes([0, 0, 1, 1], [0, 1, 0, 1], [0, 1, 1, 2], 1, -1, discount=1)
    looping_params = np.array([[3.0, 0], [3, 0], [0, 0]])
    state, _ = jaxrisk.train(jaxrisk.spsa(), problem, KEY, params=looping_params)
    assert jaxrisk.evaluate(problem, jaxrisk.probabilities_of(problem, state.params)).mean > -2.05


def test_diverged_run_keeps_last_finite_state_without_affecting_other_runs():
    algorithm = jaxrisk.configure(jaxrisk.spsa(1), {"gradient.rollout_length": 32})
    mdp = make_random_mdp(0)
    finite_batch = jaxrisk.stack([mdp, mdp])
    infinite_batch = jaxrisk.stack([mdp, dataclasses.replace(mdp, reward=mdp.reward + np.inf)])
    init = jit_unoptimized(jax.vmap(jaxrisk.init, in_axes=(None, None, 0)))
    step = jit_unoptimized(jax.vmap(jaxrisk.step, in_axes=(None, 0, 0)))

    def run_steps(state, *batches):
        for batch in batches:
            state, _ = step(algorithm, batch, state)
        return state

    last_finite = run_steps(init(algorithm, mdp, jax.random.split(KEY)), finite_batch)
    expected = run_steps(last_finite, finite_batch, finite_batch)
    actual = run_steps(last_finite, infinite_batch, finite_batch)
    assert actual.diverged.tolist() == [False, True]
    np.testing.assert_array_equal(actual.params, [expected.params[0], last_finite.params[1]])
