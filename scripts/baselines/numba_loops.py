"""`spsa` and `score` in tuned Numba, with one thread per core.

A step waits for a chain of dependent loads, so every inner loop interleaves independent rollouts:
the branches of `spsa`, and `LANE_COUNT` runs of `score`.
"""

import functools
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
from numpy import float32, uint32, uint64

from baselines import LOGIT_RANGE, MAX_WEIGHTED_STEP_SIZE, NOVELTY_DISCOUNT
from baselines.numba_kernels import (
    MDP,
    ONE,
    ZERO,
    accumulate_rows,
    compute_td_errors,
    estimate_pilot_mean,
    exponentiate,
    fill_uniform,
    get_error_weights,
    init_statistics,
    kernel,
    sample_outcome,
    update_actor,
    update_multiplier,
    update_statistics,
)

LANE_COUNT = 4
TINY = float32(1e-20)
"""Keeps decaying sums out of the subnormal range, which is slow."""
ROUNDING_ERROR = float32(np.finfo(float32).eps ** 0.5)


@kernel
def run_spsa_rollouts(mdp, settings, cdfs, noise, start, shift, step_size, critic, outputs):
    """Train `critic` on the last policy of `cdfs`, and sum its initial TD errors on the others.

    Returns:
      The final state of the last policy.
    """
    sums, visited, errors = outputs
    discount = settings.discount
    frozen_critic = critic.copy()
    pair_count = len(mdp.mask)
    states = np.full(len(sums), start, uint32)
    nominal = start
    for time in range(noise.shape[1]):
        action_uniform, outcome_uniform = noise[0, time], noise[1, time]
        continues = uint32(noise[2, time] >= settings.restart_probability)
        for branch in range(len(sums)):
            state = states[branch]
            _, outcome = sample_outcome(
                mdp, cdfs, branch * pair_count, state, action_uniform, outcome_uniform
            )
            next_state = mdp.next_state[outcome]
            error, variance_error = compute_td_errors(
                frozen_critic, discount, state, mdp.reward[outcome] - shift, next_state
            )
            sums[branch, state, 0] += error
            sums[branch, state, 1] += variance_error
            sums[branch, state, 2] += ONE
            states[branch] = next_state * continues
        _, outcome = sample_outcome(
            mdp, cdfs, len(sums) * pair_count, nominal, action_uniform, outcome_uniform
        )
        next_state = mdp.next_state[outcome]
        error, variance_error = compute_td_errors(
            critic, discount, nominal, mdp.reward[outcome] - shift, next_state
        )
        critic[nominal, 0] += step_size * error
        critic[nominal, 1] += step_size * (variance_error - step_size * error * error)
        visited[time] = nominal
        errors[time] = error
        nominal = uint32(next_state * continues)
    return nominal


@kernel
def compute_spsa_gradient(mdp, signs, sums, occupancies, multiplier, scale, gradient):
    """Set `gradient` from the differences of each state's centered sums of TD errors."""
    direction_count = len(signs)
    totals = sums[0].copy()
    for branch in range(1, len(sums)):
        totals += sums[branch]
    gradient[:] = 0
    for state in range(len(occupancies)):
        if totals[state, 2] == 0:
            continue
        occupancy, mean_weight, variance_weight = get_error_weights(occupancies, state, multiplier)
        total = mean_weight * totals[state, 0] + variance_weight * totals[state, 1]
        for ahead in range(direction_count):
            behind = ahead + direction_count
            difference = mean_weight * (sums[ahead, state, 0] - sums[behind, state, 0])
            difference += variance_weight * (sums[ahead, state, 1] - sums[behind, state, 1])
            visit_difference = sums[ahead, state, 2] - sums[behind, state, 2]
            centered = difference - total * visit_difference / totals[state, 2]
            is_significant = abs(centered) > ROUNDING_ERROR * abs(difference)
            slope = float32(is_significant) * scale * centered / occupancy
            for action in range(len(mdp.actions)):
                pair = uint64(state * len(mdp.actions) + action)
                gradient[pair] += slope * signs[ahead, pair]


@kernel
def train_spsa(mdp, settings):
    """Train one run of `spsa`, and return the averaged θ, shape [1, pairs]."""
    pair_count = len(mdp.mask)
    state_count = pair_count // len(mdp.actions)
    direction_count = settings.direction_count
    actor = np.zeros((4, pair_count), float32)
    critic = np.zeros((state_count, 2), float32)
    statistics = init_statistics(state_count, estimate_pilot_mean(mdp, settings))
    weights, perturbed, gradient = np.empty((3, pair_count), float32)
    signs = np.empty((direction_count, pair_count), float32)
    cdfs = np.empty((2 * direction_count + 1, pair_count), float32)
    noise = np.empty((3, settings.rollout_length), float32)
    sums = np.empty((2 * direction_count, state_count, 3), float32)
    visited = np.empty(settings.rollout_length, uint32)
    errors = np.empty(settings.rollout_length, float32)
    # For Δ = ±1, exp(θ + βΔ) = exp(θ) (cosh β + Δ sinh β).
    cosh = float32(np.cosh(settings.perturbation_size))
    sinh = float32(np.sinh(settings.perturbation_size))
    state = uint32(0)
    multiplier = ZERO
    for iteration in range(settings.iteration_count):
        fill_uniform(noise.ravel())
        flat_signs = signs.ravel()
        fill_uniform(flat_signs)
        for index in range(len(flat_signs)):
            flat_signs[index] = ONE if flat_signs[index] < float32(0.5) else -ONE
        exponentiate(actor[0], mdp.mask, weights)
        for branch in range(2 * direction_count):
            direction = signs[branch % direction_count]
            signed_sinh = sinh if branch < direction_count else -sinh
            for pair in range(pair_count):
                perturbed[pair] = weights[pair] * (cosh + signed_sinh * direction[pair])
            accumulate_rows(mdp, perturbed, cdfs[branch])
        accumulate_rows(mdp, weights, cdfs[-1])
        sums.ravel()[:] = 0
        shift = statistics[0][0] * (ONE - settings.discount)
        step_size = settings.critic_step_sizes[iteration]
        outputs = sums, visited, errors
        state = run_spsa_rollouts(
            mdp, settings, cdfs.ravel(), noise, state, shift, step_size, critic, outputs
        )
        variance, episode_count = update_statistics(
            settings, iteration, statistics, visited, errors, noise[2]
        )
        multiplier, effective = update_multiplier(settings, iteration, multiplier, variance)
        scale = float32(1 / (2 * settings.perturbation_size * direction_count * episode_count))
        compute_spsa_gradient(mdp, signs, sums, statistics[1], effective, scale, gradient)
        update_actor(settings, iteration, actor, gradient)
    return actor[1:2]


@kernel
def collect_lanes(mdp, cdfs, states, noise, restart_probability, outcomes):
    """Advance `states` [lanes] in place, and record the indices `outcomes` [lanes, steps]."""
    for time in range(outcomes.shape[1]):
        for lane in range(LANE_COUNT):
            action_uniform, outcome_uniform = noise[lane, 0, time], noise[lane, 1, time]
            _, outcome = sample_outcome(
                mdp, cdfs, lane * len(mdp.mask), states[lane], action_uniform, outcome_uniform
            )
            outcomes[lane, time] = outcome
            states[lane] = mdp.next_state[outcome] * (noise[lane, 2, time] >= restart_probability)


@kernel
def compute_exploration_logits(mdp, error_sums, successor_novelty, highest, logits):
    """Set the exploration policy's `logits`, and each state's `highest` novelty."""
    for pair in range(len(logits)):
        logits[pair] = ONE / np.sqrt(ONE + error_sums[0, pair])
        logits[pair] += NOVELTY_DISCOUNT * successor_novelty[pair]
    for state in range(len(highest)):
        high = ZERO
        low = float32(1e9)
        for action in range(len(mdp.actions)):
            pair = uint64(state * len(mdp.actions) + action)
            high = max(high, mdp.mask[pair] * logits[pair])
            low = min(low, logits[pair] + (ONE - mdp.mask[pair]) * float32(1e9))
        highest[state] = high
        scale = LOGIT_RANGE / max(high - low, float32(1e-9))
        for action in range(len(mdp.actions)):
            pair = uint64(state * len(mdp.actions) + action)
            logits[pair] = mdp.mask[pair] * scale * (logits[pair] - high)


@kernel
def add_td_errors(mdp, discount, shift, critic, outcomes, error_sums, visited, errors):
    """Add 1, δ and ε of each outcome to `error_sums` [3, pairs], and record its state and δ."""
    for time in range(len(outcomes)):
        outcome = outcomes[time]
        pair = uint32(outcome // uint32(len(mdp.outcomes)))
        state = uint32(pair // uint32(len(mdp.actions)))
        error, variance_error = compute_td_errors(
            critic, discount, state, mdp.reward[outcome] - shift, mdp.next_state[outcome]
        )
        error_sums[0, pair] += ONE
        error_sums[1, pair] += error
        error_sums[2, pair] += variance_error
        visited[time] = state
        errors[time] = error


@kernel
def weigh_exploration(mdp, outcomes, probabilities, highest, successor_novelty, importance):
    """Update `successor_novelty`, and set the critic's `importance` weight of each outcome."""
    pair_sums = np.zeros((len(probabilities), 2), float32)
    state_counts = np.zeros(len(highest), float32)
    for outcome in outcomes:
        pair = uint32(outcome // uint32(len(mdp.outcomes)))
        pair_sums[pair, 0] += ONE
        pair_sums[pair, 1] += highest[mdp.next_state[outcome]]
        state_counts[uint32(pair // uint32(len(mdp.actions)))] += ONE
    for time in range(len(outcomes)):
        pair = uint32(outcomes[time] // uint32(len(mdp.outcomes)))
        state_count = state_counts[uint32(pair // uint32(len(mdp.actions)))]
        successor_novelty[pair] = pair_sums[pair, 1] / pair_sums[pair, 0]
        importance[time] = probabilities[pair] * state_count / pair_sums[pair, 0]


@kernel
def train_critics(mdp, discount, shifts, step_size, critics, outcomes, importance):
    """Run TD(0) on every lane's `outcomes`, with step sizes weighted by `importance`."""
    for time in range(outcomes.shape[1]):
        for lane in range(LANE_COUNT):
            outcome = outcomes[lane, time]
            state = uint32(outcome // uint32(len(mdp.outcomes) * len(mdp.actions)))
            next_state = mdp.next_state[outcome]
            error = mdp.reward[outcome] - shifts[lane] - critics[lane, state, 0]
            error += discount * critics[lane, next_state, 0]
            target = error * error + discount * discount * critics[lane, next_state, 1]
            weighted_step = min(step_size * importance[lane, time], MAX_WEIGHTED_STEP_SIZE)
            critics[lane, state, 0] += weighted_step * error
            critics[lane, state, 1] += weighted_step * (target - critics[lane, state, 1])


@kernel
def compute_score_gradient(mdp, probabilities, error_sums, occupancies, multiplier, gradient):
    """Set `gradient` to the occupancy-weighted advantages."""
    for state in range(len(occupancies)):
        _, mean_weight, variance_weight = get_error_weights(occupancies, state, multiplier)
        baseline = ZERO
        for action in range(len(mdp.actions)):
            pair = uint64(state * len(mdp.actions) + action)
            weighted = mean_weight * error_sums[1, pair] + variance_weight * error_sums[2, pair]
            gradient[pair] = weighted / (error_sums[0, pair] + ONE)
            baseline += probabilities[pair] * gradient[pair]
        for action in range(len(mdp.actions)):
            pair = uint64(state * len(mdp.actions) + action)
            gradient[pair] = mdp.mask[pair] * (gradient[pair] - baseline)


@kernel
def normalize_rows(mdp, weights, cdf):
    """Divide `weights` by each state's total, which is the last entry of its row in `cdf`."""
    for state in range(len(weights) // len(mdp.actions)):
        scale = ONE / cdf[uint64((state + 1) * len(mdp.actions) - 1)]
        for action in range(len(mdp.actions)):
            weights[uint64(state * len(mdp.actions) + action)] *= scale


@kernel
def train_score(mdp, settings):
    """Train `LANE_COUNT` runs of `score`, and return their averaged θ, shape [lanes, pairs]."""
    pair_count = len(mdp.mask)
    state_count = pair_count // len(mdp.actions)
    discount = settings.discount
    lanes = range(LANE_COUNT)
    actors = np.zeros((LANE_COUNT, 4, pair_count), float32)
    critics = np.zeros((LANE_COUNT, state_count, 2), float32)
    error_sums = np.zeros((LANE_COUNT, 3, pair_count), float32)
    novelty = np.full((LANE_COUNT, pair_count), 1 / (1 - NOVELTY_DISCOUNT), float32)
    statistics = [init_statistics(state_count, estimate_pilot_mean(mdp, settings)) for _ in lanes]
    multipliers, shifts = np.zeros((2, LANE_COUNT), float32)
    states = np.zeros(LANE_COUNT, uint32)
    probabilities, cdfs, extra_cdfs = np.empty((3, LANE_COUNT, pair_count), float32)
    highest = np.empty((LANE_COUNT, state_count), float32)
    logits, weights, gradient = np.empty((3, pair_count), float32)
    noise = np.empty((LANE_COUNT, 3, settings.rollout_length), float32)
    extra_noise = np.empty((LANE_COUNT, 3, settings.exploration_length), float32)
    outcomes = np.empty((LANE_COUNT, settings.rollout_length), uint32)
    extra_outcomes = np.empty((LANE_COUNT, settings.exploration_length), uint32)
    importance = np.empty(extra_outcomes.shape, float32)
    unit_importance = np.ones(outcomes.shape, float32)
    visited = np.empty(settings.rollout_length, uint32)
    errors = np.empty(settings.rollout_length, float32)
    for iteration in range(settings.iteration_count):
        fill_uniform(noise.ravel())
        fill_uniform(extra_noise.ravel())
        for lane in lanes:
            exponentiate(actors[lane, 0], mdp.mask, probabilities[lane])
            accumulate_rows(mdp, probabilities[lane], cdfs[lane])
            normalize_rows(mdp, probabilities[lane], cdfs[lane])
            compute_exploration_logits(mdp, error_sums[lane], novelty[lane], highest[lane], logits)
            exponentiate(logits, mdp.mask, weights)
            accumulate_rows(mdp, weights, extra_cdfs[lane])
        restart = settings.restart_probability
        collect_lanes(mdp, cdfs.ravel(), states, noise, restart, outcomes)
        starts = np.zeros(LANE_COUNT, uint32)
        extra_restart = float32(restart / 2)
        collect_lanes(mdp, extra_cdfs.ravel(), starts, extra_noise, extra_restart, extra_outcomes)
        for lane in lanes:
            scalars, occupancies = statistics[lane]
            shifts[lane] = shift = scalars[0] * (ONE - discount)
            sums = error_sums[lane]
            flat_sums = sums.ravel()
            for index in range(len(flat_sums)):
                flat_sums[index] = settings.error_decays[iteration] * flat_sums[index] + TINY
            for recorded in (extra_outcomes[lane], outcomes[lane]):
                add_td_errors(mdp, discount, shift, critics[lane], recorded, sums, visited, errors)
            weigh_exploration(
                mdp,
                extra_outcomes[lane],
                probabilities[lane],
                highest[lane],
                novelty[lane],
                importance[lane],
            )
            variance, _ = update_statistics(
                settings, iteration, statistics[lane], visited, errors, noise[lane, 2]
            )
            multipliers[lane], effective = update_multiplier(
                settings, iteration, multipliers[lane], variance
            )
            compute_score_gradient(mdp, probabilities[lane], sums, occupancies, effective, gradient)
            update_actor(settings, iteration, actors[lane], gradient)
        step_size = settings.critic_step_sizes[iteration]
        train_critics(mdp, discount, shifts, step_size, critics, extra_outcomes, importance)
        train_critics(mdp, discount, shifts, step_size, critics, outcomes, unit_importance)
    return actors[:, 1].copy()


def compile_training(job):
    """Compile `job`, and return a function that runs it and returns θ [seeds, states, actions]."""
    state_count, action_count, outcome_count = job.probability.shape
    outcome_cdf = np.cumsum(job.probability, axis=-1)
    outcome_cdf[outcome_cdf > 1 - 1e-9] = 1  # No padded outcome may be sampled.
    mdp = MDP(
        outcome_cdf.astype(float32).ravel(),
        job.next_state.astype(uint32).ravel(),
        job.reward.astype(float32).ravel(),
        job.probability.any(axis=-1).astype(float32).ravel(),
        (0,) * action_count,
        (0,) * outcome_count,
    )
    train_group, group_size = {"spsa": (train_spsa, 1), "score": (train_score, LANE_COUNT)}[
        job.algorithm_name
    ]

    @numba.njit(nogil=True)
    def train_from_seed(mdp, settings, seed):
        np.random.seed(seed)  # noqa: NPY002 - Numba's stream for this thread.
        return train_group(mdp, settings)

    def train():
        with ThreadPoolExecutor(numba.get_num_threads()) as pool:
            seeds = range(0, job.seed_count, group_size)
            groups = pool.map(functools.partial(train_from_seed, mdp, job.settings), seeds)
            return np.concatenate(list(groups)).reshape(-1, state_count, action_count)

    train_from_seed(mdp, job.settings._replace(iteration_count=0), 0)  # The first call compiles.
    return train
