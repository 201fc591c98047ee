"""Sampling of actions by a Gibbs policy under a tabular MDP's action mask."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import softmax

import jaxrisk


@pytest.mark.parametrize(
    ("available_actions", "action_count"), [([1, 2, 4], 6), ([9, 15, 33, 64, 73], 80)]
)
def test_gibbs_never_selects_masked_action(available_actions, action_count):
    states = [0] * len(available_actions) + [1]
    actions = [*available_actions, action_count - 1]
    mdp = jaxrisk.from_outcomes(states, actions, 0, 1, 1, discount=0.5)
    policy = jaxrisk.Gibbs()
    extreme_words = jnp.array([0, 2**31, 2**32 - 1], jnp.uint32)

    @jax.vmap
    def select_boundary_actions(key):
        sampler = policy.build_sampler(3 * jax.random.normal(key, (2, action_count)), mdp)
        boundary_words = [level[0].ravel() + shift for level in sampler for shift in (0, 1)]
        lowest_bit = policy.sample_noise(None, key, 1) & 1
        words = jnp.concatenate([extreme_words, *boundary_words]) | lowest_bit
        return jax.vmap(policy.select_action, (None, None, 0))(sampler, 0, words)

    actual = jax.jit(select_boundary_actions)(jax.random.split(jax.random.key(0), 500))
    assert set(np.ravel(actual)) == set(available_actions)


@pytest.mark.parametrize("action_count", [1, 8, 9, 51, 65])
@pytest.mark.parametrize("sample_count", [2000, 0], ids=["tabulated", "row by row"])
def test_gibbs_inverts_the_cdf_for_any_action_count(action_count, sample_count):
    rng = np.random.default_rng(0)
    policy = jaxrisk.Gibbs()
    is_available = rng.random(action_count) < 0.7
    is_available[-1] = True
    mdp = jaxrisk.from_outcomes([[0], [1]], np.flatnonzero(is_available), 0, 1, 1, discount=0.5)
    params = rng.normal(size=(2, action_count))
    words = policy.sample_noise(None, jax.random.key(0), 2000)

    def sample_action(word):
        return policy.select_action(
            policy.build_sampler(params, mdp, sample_count), np.uint32(1), word
        )

    cdf = np.cumsum(softmax(params, mdp.action_mask)[1])
    expected = np.searchsorted(cdf, np.array(words) / 2**32)
    np.testing.assert_array_equal(jax.jit(jax.vmap(sample_action))(words), expected)
