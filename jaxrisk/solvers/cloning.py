"""Behavior cloning: fits a network to a user's policy, so that a search can start from it."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array

from jaxrisk.algorithms.batched.base import BatchedLearner
from jaxrisk.core.types import ArrayTree
from jaxrisk.envs.protocol import Problem
from jaxrisk.envs.spaces import ActionSpace, Box
from jaxrisk.evaluation.policy_caller import build_calling_spec
from jaxrisk.policies.normalized import InputStatistics, NormalizedParams
from jaxrisk.policies.trained import TrainedPolicy
from jaxrisk.rollout.parallel import collect_parallel_steps, start_episodes

MAX_EPISODE_STEPS = 256
MAX_SAMPLE_VALUES = 2**18
"""Bounds the number of demonstrated steps times the size of an observation."""
BATCH_SIZE = 256
STEP_COUNT = 1500
LEARNING_RATE = 0.1
"""Adam's initial step size, in units of the network's `scale`."""
LABEL_SMOOTHING = 0.1
"""The probability that is spread over all discrete actions, so that the clone still explores."""


@jax.jit
def clone_policy(
    learner: BatchedLearner, problem: Problem, policy: TrainedPolicy, key: Array
) -> NormalizedParams:
    """Return parameters with which the policy of `learner` imitates `policy` on a simulator."""
    params_key, sample_key, batch_key = jax.random.split(key, 3)
    params = learner.sample_params(problem, params_key)
    observations, actions = _demonstrate(problem, policy, len(params.inputs.mean), sample_key)
    statistics = InputStatistics.from_samples(observations, jnp.ones(len(observations)))
    params = params._replace(inputs=statistics)
    inputs = statistics.normalize(observations)
    observed_problem: Any = learner.get_policy(problem, None).problem

    def compute_loss(weights: ArrayTree, indices: Array) -> Array:
        sampler = learner.policy.build_sampler(params._replace(network=weights), observed_problem)
        outputs = jax.vmap(sampler.compute_outputs)(inputs[indices])
        return _compute_imitation_loss(observed_problem.actions, outputs, actions[indices])

    schedule = optax.cosine_decay_schedule(1.0, STEP_COUNT)
    step_size = LEARNING_RATE * learner.policy.network.scale
    optimizer = optax.adam(lambda count: step_size * schedule(count))

    def update(carry: ArrayTree, indices: Array) -> tuple[ArrayTree, None]:
        weights, optimizer_state = carry
        gradient = jax.grad(compute_loss)(weights, indices)
        updates, optimizer_state = optimizer.update(gradient, optimizer_state)
        return (optax.apply_updates(weights, updates), optimizer_state), None

    batches = jax.random.randint(batch_key, (STEP_COUNT, BATCH_SIZE), 0, len(inputs))
    (weights, _), _ = lax.scan(update, (params.network, optimizer.init(params.network)), batches)
    return params._replace(network=weights)


def _demonstrate(
    problem: Problem, policy: TrainedPolicy, input_size: int, key: Array
) -> tuple[Array, Array]:
    """Return observations [steps, input_size] and the actions that `policy` takes in them."""
    reset_key, step_key, noise_key = jax.random.split(key, 3)
    step_count = min(problem.horizon or MAX_EPISODE_STEPS, MAX_EPISODE_STEPS)
    env_count = max(4, MAX_SAMPLE_VALUES // (step_count * input_size))
    spec = build_calling_spec(problem, policy)
    progress = start_episodes(spec.problem, reset_key, env_count)
    _, steps = collect_parallel_steps(*spec, progress, step_key, step_count)
    states, actions = jax.tree.map(
        lambda leaf: lax.collapse(leaf, 0, 2),
        (steps.progress.env_state.state, steps.transitions.action),
    )
    observations = jax.vmap(problem.observe)(states)
    # The unit of the accumulated return is not known yet. Noise in its place teaches the clone to
    # ignore that input.
    noise = jax.random.normal(noise_key, (len(observations), input_size - observations.shape[1]))
    return jnp.hstack([observations, noise]), actions


def _compute_imitation_loss(space: ActionSpace, outputs: Array, actions: Array) -> Array:
    actions = actions.reshape(len(actions), *space.shape)
    if isinstance(space, Box):
        errors = space.convert_action(space.squash(outputs)) - jnp.clip(
            actions, space.low, space.high
        )
        width = jnp.asarray(space.high) - space.low
        return jnp.mean((errors / jnp.where(jnp.isfinite(width), width, 1)) ** 2)
    labels = jax.nn.one_hot(actions.astype(jnp.int32), space.count)
    return optax.softmax_cross_entropy(outputs, optax.smooth_labels(labels, LABEL_SMOOTHING)).mean()
