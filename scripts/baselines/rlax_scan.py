"""`spsa` and `score` in idiomatic JAX: rlax, Optax, `vmap` and `scan`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
import rlax

from baselines import (
    EPISODE_WINDOW,
    LOGIT_RANGE,
    MAX_WEIGHTED_STEP_SIZE,
    NOVELTY_DISCOUNT,
    OCCUPANCY_STEP_SIZE,
    OFFSET_STEP_SIZE,
    UNIFORM_OCCUPANCY,
)


class MDP(NamedTuple):
    """A tabular MDP. `mask` has shape [states, actions], and the others also have outcomes."""

    log_probability: jax.Array
    next_state: jax.Array
    reward: jax.Array
    mask: jax.Array


class Transition(NamedTuple):
    state: jax.Array
    action: jax.Array
    reward: jax.Array
    next_state: jax.Array
    restart: jax.Array


class EstimatorState(NamedTuple):
    """The state of either estimator. Only `score` uses the last two fields."""

    state: jax.Array
    critic: jax.Array
    offset: jax.Array
    episode: tuple
    """The time step within the episode, and the discounted sum of its TD errors."""
    averages: jax.Array
    """Per rollout: the episode count, the sum of squared TD errors, and that sum's weight."""
    occupancies: jax.Array
    error_sums: jax.Array
    successor_novelty: jax.Array


def collect(mdp, logits, state, key, length, restart_probability, shift):
    """Return the final state and the transitions of a rollout, with rewards minus `shift`."""

    def step(state, key):
        action_key, outcome_key, restart_key = jax.random.split(key, 3)
        action = rlax.softmax().sample(action_key, jnp.where(mdp.mask[state], logits[state], -1e9))
        outcome = jax.random.categorical(outcome_key, mdp.log_probability[state, action])
        next_state = mdp.next_state[state, action, outcome]
        reward = mdp.reward[state, action, outcome] - shift
        restart = jax.random.bernoulli(restart_key, restart_probability)
        transition = Transition(state, action, reward, next_state, restart)
        return jnp.where(restart, 0, next_state), transition

    return jax.lax.scan(step, state, jax.random.split(key, length))


def compute_td_errors(critic, discount, transition):
    """Return the TD errors of the mean and the variance, for `critic` of shape [states, 2]."""
    value, variance = critic[transition.state]
    next_value, next_variance = critic[transition.next_state]
    error = rlax.td_learning(value, transition.reward, discount, next_value)
    return jnp.stack([error, rlax.td_learning(variance, error**2, discount**2, next_variance)])


def train_critic(critic, discount, transitions, step_sizes):
    """Return the critic after TD(0) on `transitions`, and the TD errors."""

    def step(critic, inputs):
        transition, step_size = inputs
        errors = compute_td_errors(critic, discount, transition)
        return critic.at[transition.state].add(step_size * errors), errors

    return jax.lax.scan(step, critic, (transitions, step_sizes))


def update_statistics(settings, carry, transitions, errors, iteration):
    """Return `carry` with the averages, occupancies and offset after an on-policy rollout."""
    discount = settings.discount

    def step(episode, inputs):
        time, martingale = episode
        error, restart = inputs
        next_episode = time + 1, martingale + discount**time * error
        return optax.tree.where(restart, (0.0, 0.0), next_episode), episode

    episode, (times, martingales) = jax.lax.scan(step, carry.episode, (errors, transitions.restart))
    weights = discount**times
    importance = (discount / (1 - settings.restart_probability)) ** times
    terms = [jnp.full_like(errors, 1 - discount), weights * errors**2, weights * (1 - discount**2)]
    step_size = jnp.clip(carry.averages[0] / EPISODE_WINDOW, 1 / (1 + iteration), 1)
    sample = jnp.sum(jnp.stack(terms) * importance, axis=1)
    averages = optax.incremental_update(sample, carry.averages, step_size)
    baseline = jnp.average(martingales + weights * errors, weights=importance)
    factors = jnp.stack([jnp.ones_like(weights), weights, martingales - baseline], axis=1)
    visits = jax.ops.segment_sum(
        importance[:, None] * factors, transitions.state, len(carry.critic)
    )
    offset_error = errors.sum() / ((len(errors) + EPISODE_WINDOW) * (1 - discount))
    return carry._replace(
        offset=carry.offset + OFFSET_STEP_SIZE * offset_error,
        episode=episode,
        averages=averages,
        occupancies=optax.incremental_update(
            visits / averages[0], carry.occupancies, OCCUPANCY_STEP_SIZE
        ),
    )


def weigh_errors(occupancies, errors):
    """Return the gradients [2, states, ...] of the mean and the variance, for errors δ and ε."""
    first, second, martingale = occupancies.T[..., None]
    floor = UNIFORM_OCCUPANCY / len(occupancies)
    variance_gradient = (second + floor / 3) * errors[..., 1] + 2 * martingale * errors[..., 0]
    return jnp.stack([(first + floor) * errors[..., 0], variance_gradient])


def estimate_spsa(mdp, settings, theta, carry, key, iteration):
    """Return the next carry, and the gradients [2, states, actions] of the two moments."""
    direction_key, rollout_key = jax.random.split(key)
    directions = jax.random.rademacher(direction_key, (settings.direction_count, *theta.shape))
    shifts = settings.perturbation_size * jnp.concatenate([directions, -directions])
    discount = settings.discount
    options = settings.rollout_length, settings.restart_probability, carry.offset * (1 - discount)

    def sum_branch_errors(logits):
        _, transitions = collect(mdp, logits, carry.state, rollout_key, *options)
        errors = jax.vmap(compute_td_errors, (None, None, 0))(carry.critic, discount, transitions)
        terms = jnp.column_stack([errors, jnp.ones(len(errors))])
        return jax.ops.segment_sum(terms, transitions.state, len(theta))

    sums, counts = jnp.split(jax.vmap(sum_branch_errors)(theta + shifts), [2], axis=-1)
    centered = sums - counts / jnp.maximum(counts.sum(axis=0), 1) * sums.sum(axis=0)
    centered = jnp.where(jnp.abs(centered) > 3e-4 * jnp.abs(sums), centered, 0)

    state, transitions = collect(mdp, theta, carry.state, rollout_key, *options)
    step_sizes = jnp.full(settings.rollout_length, settings.critic_step_sizes[iteration])
    critic, errors = train_critic(carry.critic, discount, transitions, step_sizes)
    carry = update_statistics(settings, carry, transitions, errors[:, 0], iteration)
    visit_counts = carry.averages[0] * (carry.occupancies[:, 0] + UNIFORM_OCCUPANCY / len(theta))
    slopes = jnp.einsum("bse,bsa->sae", centered, shifts) / jnp.sum(shifts[:, 0, 0] ** 2)
    jacobian = weigh_errors(carry.occupancies, slopes / visit_counts[:, None, None])
    return carry._replace(state=state, critic=critic), jacobian


def explore(mdp, settings, carry, key):
    """Return the exploration policy's transitions, its pair counts and the next novelty table."""
    novelty = (
        jax.lax.rsqrt(1 + carry.error_sums[..., 2]) + NOVELTY_DISCOUNT * carry.successor_novelty
    )
    highest = jnp.max(novelty, axis=1, where=mdp.mask, initial=0)
    gaps = jnp.where(mdp.mask, highest[:, None] - novelty, 0)
    logits = -LOGIT_RANGE * gaps / jnp.maximum(gaps.max(axis=1, keepdims=True), 1e-9)
    shift = carry.offset * (1 - settings.discount)
    length = settings.exploration_length
    _, extra = collect(mdp, logits, 0, key, length, settings.restart_probability / 2, shift)
    zeros = jnp.zeros(mdp.mask.shape)
    counts = zeros.at[extra.state, extra.action].add(1)
    totals = zeros.at[extra.state, extra.action].add(highest[extra.next_state])
    means = totals / jnp.maximum(counts, 1)
    return extra, counts, jnp.where(counts > 0, means, carry.successor_novelty)


def estimate_score(mdp, settings, theta, carry, key, iteration):
    """Return the next carry, and the ascent directions [2, states, actions] of the two moments."""
    rollout_key, exploration_key = jax.random.split(key)
    discount = settings.discount
    options = settings.rollout_length, settings.restart_probability, carry.offset * (1 - discount)
    state, on_policy = collect(mdp, theta, carry.state, rollout_key, *options)
    extra, counts, successor_novelty = explore(mdp, settings, carry, exploration_key)
    transitions = jax.tree.map(jnp.append, extra, on_policy)
    errors = jax.vmap(compute_td_errors, (None, None, 0))(carry.critic, discount, transitions)
    error_sums = settings.error_decays[iteration] * carry.error_sums
    error_sums = error_sums.at[transitions.state, transitions.action].add(
        jnp.column_stack([errors, jnp.ones(len(errors))])
    )
    on_policy_errors = errors[settings.exploration_length :, 0]
    carry = update_statistics(settings, carry, on_policy, on_policy_errors, iteration)

    probabilities = jax.nn.softmax(theta, where=mdp.mask)
    ratios = probabilities * counts.sum(axis=1, keepdims=True) / jnp.maximum(counts, 1)
    importance = jnp.append(ratios[extra.state, extra.action], jnp.ones(settings.rollout_length))
    step_sizes = settings.critic_step_sizes[iteration] * importance
    step_sizes = jnp.minimum(step_sizes, MAX_WEIGHTED_STEP_SIZE)
    critic, _ = train_critic(carry.critic, discount, transitions, step_sizes)
    values = weigh_errors(carry.occupancies, error_sums[..., :2] / (error_sums[..., 2:] + 1))
    jacobian = mdp.mask * (values - jnp.sum(probabilities * values, axis=-1, keepdims=True))
    carry = carry._replace(
        state=state, critic=critic, error_sums=error_sums, successor_novelty=successor_novelty
    )
    return carry, jacobian


def init_estimator(mdp, settings, key):
    """Return the initial `EstimatorState`, with the offset from a pilot rollout."""
    shape = mdp.mask.shape
    options = settings.rollout_length, settings.restart_probability, 0.0
    _, transitions = collect(mdp, jnp.zeros(shape), 0, key, *options)
    return EstimatorState(
        state=0,
        critic=jnp.zeros((shape[0], 2)),
        offset=transitions.reward.mean() / (1 - settings.discount),
        episode=(0.0, 0.0),
        averages=jnp.zeros(3),
        occupancies=jnp.zeros((shape[0], 3)),
        error_sums=jnp.zeros((*shape, 3)),
        successor_novelty=jnp.full(shape, 1 / (1 - NOVELTY_DISCOUNT)),
    )


def train_run(estimate, mdp, settings, key):
    """Train one run with the estimator `estimate`, and return the averaged θ."""
    adam = optax.scale_by_adam(settings.adam_b1, settings.adam_b2, eps=1e-18)

    def run_iteration(carry, iteration):
        theta, average, adam_state, multiplier, estimator = carry
        iteration_key = jax.random.fold_in(key, iteration + 1)
        estimator, jacobian = estimate(mdp, settings, theta, estimator, iteration_key, iteration)
        variance = estimator.averages[1] / estimator.averages[2]
        excess = jnp.minimum(variance / settings.max_variance - 1, 1)
        excess *= jnp.minimum((iteration + 1) / (settings.warm_up + 1), 1) ** 2
        gradient = jacobian[0] - multiplier * jnp.exp(settings.penalty * excess) * jacobian[1]
        direction, adam_state = adam.update(gradient, adam_state)
        direction -= settings.weight_decays[iteration] * theta
        theta += settings.actor_step_sizes[iteration] * direction
        theta = theta.clip(-settings.radii[iteration], settings.radii[iteration])
        average += (theta - average) / (1 + settings.average_fraction * iteration)
        clipped_excess = jnp.clip(excess / settings.band, -1, 1)
        growth = jnp.expm1(settings.multiplier_step_sizes[iteration] * clipped_excess)
        multiplier = jnp.maximum(0, multiplier + (multiplier + settings.multiplier_offset) * growth)
        return (theta, average, adam_state, multiplier, estimator), None

    theta = jnp.zeros(mdp.mask.shape)
    estimator = init_estimator(mdp, settings, jax.random.fold_in(key, 0))
    initial_carry = theta, theta, adam.init(theta), 0.0, estimator
    iterations = jnp.arange(settings.iteration_count)
    (_, average, *_), _ = jax.lax.scan(run_iteration, initial_carry, iterations)
    return average


def compile_training(job):
    """Compile `job`, and return a function that runs it and returns θ [seeds, states, actions]."""
    mdp = MDP(
        log_probability=jnp.log(job.probability),
        next_state=jnp.asarray(job.next_state),
        reward=jnp.asarray(job.reward),
        mask=jnp.asarray(job.probability.any(axis=-1)),
    )
    settings = jax.tree.map(
        lambda leaf: jnp.asarray(leaf) if jnp.ndim(leaf) else leaf, job.settings
    )
    keys = jax.random.split(jax.random.key(0), job.seed_count)
    estimate = {"spsa": estimate_spsa, "score": estimate_score}[job.algorithm_name]
    train_runs = jax.vmap(lambda mdp, key: train_run(estimate, mdp, settings, key), (None, 0))
    program = jax.jit(train_runs).lower(mdp, keys).compile()
    return lambda: jax.device_get(program(mdp, keys))
