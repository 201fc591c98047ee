"""Flax and Equinox modules as policies and critics."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax_helpers import jit_unoptimized

import jaxrisk
from jaxrisk.algorithms import ppo

KEY = jax.random.key(0)


class NormalizedDense(nn.Module):
    @nn.compact
    def __call__(self, inputs):
        return nn.Dense(2)(nn.BatchNorm(use_running_average=True)(inputs))


class ImageNetwork(nn.Module):
    @nn.compact
    def __call__(self, inputs):
        pixels = nn.Conv(2, (2, 2))(inputs.features["image"]).ravel()
        return nn.Dense(2)(jnp.concatenate([pixels, inputs.features["gauge"], inputs.context]))


def make_problem(**options):
    def step(state, action, key):
        return state + 1.0, action * (1 + jax.random.normal(key)), False

    return jaxrisk.simulator(
        lambda key: 0.0, step, actions=2, horizon=2, standardize=False, **options
    )


def take_one_step(learner, problem):
    @jit_unoptimized
    def run():
        state = jaxrisk.init(learner, problem, KEY)
        return state, jaxrisk.step(learner, problem, state)[0]

    return run()


def assert_survives_save_and_load(policy, problem, path, network):
    policy.save(path)
    loaded = jaxrisk.load_policy(path, problem, network)
    keys = jax.random.split(KEY, 64)
    actions = [
        jit_unoptimized(jax.vmap(lambda key, each=each: each(1.0, key, 1, 0.5)))(keys)
        for each in (policy, loaded)
    ]
    np.testing.assert_array_equal(*actions)
    return loaded


def test_ppo_trains_equinox_policy_and_nnx_critic(tmp_path):
    module = eqx.nn.MLP(2, 2, 4, 1, key=KEY)
    learner = ppo(policy=module, critic=nnx.Linear(2, 1, rngs=nnx.Rngs(0)), env_count=8)
    problem = make_problem()
    before, after = take_one_step(learner, problem)
    assert not after.diverged
    kernels = [
        jax.tree.leaves(state.estimator.critics[0].weights.body)[-1] for state in (before, after)
    ]
    assert (kernels[0] != kernels[1]).any()

    policy = jaxrisk.policy_of(learner, problem, after.params)
    loaded = assert_survives_save_and_load(policy, problem, tmp_path / "policy.npz", module)
    assert loaded.weights(jnp.ones(2)).shape == (2,)
    assert (loaded.weights.layers[0].weight != module.layers[0].weight).any()


def test_ppo_passes_image_and_dict_features_to_structured_network():
    module = ImageNetwork()
    network = jaxrisk.Network(module.init, module.apply, structured=True)
    problem = make_problem(
        features=lambda state: {"image": state * jnp.eye(3)[..., None], "gauge": jnp.ones(2)},
        network=network,
    )
    before, after = take_one_step(ppo(5.0, critic=network, env_count=8), problem)
    kernels = [state.params.network["params"]["Dense_0"]["kernel"] for state in (before, after)]
    # The inputs are 3 · 3 · 2 activations, the gauge, the time and the accumulated return.
    assert kernels[1].shape == (18 + 2 + 2, 2)
    assert (kernels[0] != kernels[1]).any()


def test_flax_batch_stats_are_not_trained(tmp_path):
    problem = make_problem(network=NormalizedDense())
    learner = jaxrisk.spsa().on(problem)
    params = 1 + np.asarray(learner.policy.init(problem))
    policy = jaxrisk.policy_of(learner, problem, params)
    assert (policy.weights["batch_stats"]["BatchNorm_0"]["var"] == 1).all()
    assert (policy.weights["params"]["BatchNorm_0"]["scale"] != 1).all()

    # Release 0.1.0 did train them, and its files keep their values.
    path = tmp_path / "policy.npz"
    policy.save(path)
    arrays = dict(np.load(path))
    np.savez(path, **arrays | {"weights_1": np.full(2, 3.0)})
    assert (
        jaxrisk.load_policy(path, problem).weights["batch_stats"]["BatchNorm_0"]["var"] == 3
    ).all()

    batched_policy = ppo().on(problem).policy

    def sum_outputs(params):
        return batched_policy.build_sampler(params, problem).compute_outputs(jnp.ones(2)).sum()

    gradient = jit_unoptimized(lambda: jax.grad(sum_outputs)(batched_policy.init(problem)))()
    assert not np.any(jax.tree.leaves(gradient.network["batch_stats"]))
    assert gradient.network["params"]["Dense_0"]["bias"].all()


def test_network_with_wrong_input_size_raises_input_error():
    problem = make_problem(network=eqx.nn.MLP(5, 2, 4, 1, key=KEY))
    with pytest.raises(jaxrisk.InputError, match="observation of size 2"):
        jaxrisk.train(ppo(), problem, KEY, 1000)
