"""The Numba kernels that `spsa` and `score` share: float32, `fastmath`, and no branch in a step.

Indices are unsigned, which removes Numba's test for negative ones. A table over state-action pairs
is flat, so that loops over it vectorize.
"""

from typing import NamedTuple

import numba
import numpy as np
from numpy import float32, uint32, uint64

from baselines import EPISODE_WINDOW, OCCUPANCY_STEP_SIZE, OFFSET_STEP_SIZE, UNIFORM_OCCUPANCY

kernel = numba.njit(fastmath=True, error_model="numpy")
inlined = numba.njit(fastmath=True, error_model="numpy", inline="always")
ZERO = float32(0)
ONE = float32(1)
TWO = float32(2)


class MDP(NamedTuple):
    """A tabular MDP with flat arrays.

    Attributes:
      outcome_cdf: The cumulative probabilities, in the order [states, actions, outcomes].
      next_state: The next state of each outcome.
      reward: The reward of each outcome.
      mask: 1 for an available action and 0 for any other, in the order [states, actions].
      actions: A tuple with an entry per action. Its length is a constant to the compiler.
      outcomes: A tuple with an entry per outcome of a pair.
    """

    outcome_cdf: np.ndarray
    next_state: np.ndarray
    reward: np.ndarray
    mask: np.ndarray
    actions: tuple
    outcomes: tuple


@inlined
def hash_counter(counter):
    """Return 32 random bits for `counter`, by MurmurHash3's finalizer, which vectorizes."""
    word = uint32(uint32(counter ^ (counter >> uint32(16))) * uint32(0x85EBCA6B))
    word = uint32(uint32(word ^ (word >> uint32(13))) * uint32(0xC2B2AE35))
    return uint32(word ^ (word >> uint32(16)))


@kernel
def fill_uniform(samples):
    """Fill the flat array `samples` with uniform samples from [0, 1)."""
    start = uint32(np.random.randint(0, 2**32))  # noqa: NPY002 - Numba's stream for this thread.
    for index in range(len(samples)):
        word = hash_counter(uint32(start + uint32(index)))
        samples[index] = float32(np.int32(word >> uint32(8))) * float32(2.0**-24)


@kernel
def exponentiate(logits, mask, weights):
    """Set `weights` to `mask` · exp(`logits`) for |logits| ≤ 10, in a loop that vectorizes."""
    for index in range(len(logits)):
        x = logits[index] * float32(1 / 32)
        tail = float32(1 / 6) + x * (float32(1 / 24) + x * float32(1 / 120))
        power = ONE + x * (ONE + x * (float32(0.5) + x * tail))
        for _ in range(5):
            power *= power
        weights[index] = mask[index] * power


@kernel
def accumulate_rows(mdp, weights, cdf):
    """Set `cdf` to the cumulative sums of `weights` over each state's actions."""
    for state in range(len(weights) // len(mdp.actions)):
        total = ZERO
        for action in range(len(mdp.actions)):
            pair = uint64(state * len(mdp.actions) + action)
            total += weights[pair]
            cdf[pair] = total


@inlined
def count_below(cdf, start, width, threshold):
    """Return the index that `threshold` selects from `cdf[start : start + width]`."""
    count = uint32(0)
    for offset in range(width - 1):
        count = uint32(count + uint32(cdf[start + uint64(offset)] <= threshold))
    return uint64(count)


@inlined
def sample_outcome(mdp, cdf, table_start, state, action_uniform, outcome_uniform):
    """Return the indices of a pair and its outcome, for the policy at `cdf[table_start:]`."""
    action_count = len(mdp.actions)
    first_pair = uint64(state) * uint64(action_count)
    row = uint64(table_start) + first_pair
    total = cdf[row + uint64(action_count - 1)]
    pair = first_pair + count_below(cdf, row, action_count, action_uniform * total)
    first_outcome = pair * uint64(len(mdp.outcomes))
    offset = count_below(mdp.outcome_cdf, first_outcome, len(mdp.outcomes), outcome_uniform)
    return pair, first_outcome + offset


@inlined
def compute_td_errors(critic, discount, state, reward, next_state):
    """Return the TD errors of the mean and the variance, for `critic` of shape [states, 2]."""
    error = reward + discount * critic[next_state, 0] - critic[state, 0]
    return error, error * error + discount * discount * critic[next_state, 1] - critic[state, 1]


@kernel
def estimate_pilot_mean(mdp, settings):
    """Return the mean return of the uniform policy, from one rollout."""
    cdf = np.empty_like(mdp.mask)
    accumulate_rows(mdp, mdp.mask, cdf)
    noise = np.empty((settings.rollout_length, 3), float32)
    fill_uniform(noise.ravel())
    state = uint32(0)
    total = ZERO
    for time in range(len(noise)):
        _, outcome = sample_outcome(mdp, cdf, 0, state, noise[time, 0], noise[time, 1])
        total += mdp.reward[outcome]
        state = uint32(mdp.next_state[outcome] * (noise[time, 2] >= settings.restart_probability))
    return total / float32(len(noise)) / (ONE - settings.discount)


@kernel
def init_statistics(state_count, offset):
    """Return the scalars that `update_statistics` names, and the occupancies [states, 3]."""
    scalars = np.array([offset, ONE, ONE, ZERO, ZERO, ZERO, ZERO], float32)
    return scalars, np.zeros((state_count, 3), float32)


@kernel
def update_statistics(settings, iteration, statistics, states, errors, restart_uniform):
    """Add an on-policy rollout to `statistics`, and return the variance and the episode count."""
    scalars, occupancies = statistics
    offset, importance, weight, martingale, episode_count, square_sum, square_weight = scalars
    discount = settings.discount
    growth = discount / (ONE - settings.restart_probability)
    visits = np.zeros_like(occupancies)
    importance_total = weight_total = square_total = martingale_total = ZERO
    for time in range(len(states)):
        state = states[time]
        visits[state, 0] += importance
        visits[state, 1] += importance * weight
        visits[state, 2] += importance * martingale
        martingale += weight * errors[time]
        importance_total += importance
        weight_total += importance * weight
        square_total += importance * weight * errors[time] * errors[time]
        martingale_total += importance * martingale
        continues = float32(restart_uniform[time] >= settings.restart_probability)
        importance = continues * growth * importance + (ONE - continues)
        weight = continues * discount * weight + (ONE - continues)
        martingale *= continues

    step_size = float32(min(max(episode_count / EPISODE_WINDOW, 1 / (1 + iteration)), 1))
    episode_count += step_size * (importance_total * (ONE - discount) - episode_count)
    square_sum += step_size * (square_total - square_sum)
    square_weight += step_size * (weight_total * (ONE - discount * discount) - square_weight)
    baseline = martingale_total / importance_total
    for state in range(len(visits)):
        visits[state, 2] -= baseline * visits[state, 0]
    flat = occupancies.ravel()
    flat_visits = visits.ravel()
    for index in range(len(flat)):
        flat[index] += OCCUPANCY_STEP_SIZE * (flat_visits[index] / episode_count - flat[index])
    offset += OFFSET_STEP_SIZE * errors.sum() / ((len(errors) + EPISODE_WINDOW) * (1 - discount))
    scalars[:4] = float32(offset), importance, weight, martingale
    scalars[4:] = episode_count, square_sum, square_weight
    return square_sum / square_weight, episode_count


@inlined
def get_error_weights(occupancies, state, multiplier):
    """Return d₁, and the factors on δ and on ε in the gradient of the Lagrangian."""
    floor = UNIFORM_OCCUPANCY / float32(len(occupancies))
    occupancy = occupancies[state, 0] + floor
    variance_weight = -multiplier * (occupancies[state, 1] + floor * float32(1 / 3))
    return occupancy, occupancy - TWO * multiplier * occupancies[state, 2], variance_weight


@kernel
def update_multiplier(settings, iteration, multiplier, variance):
    """Return the next multiplier, and the effective multiplier of this iteration."""
    excess = min(variance / settings.max_variance - 1, 1.0)
    excess *= min((iteration + 1) / (settings.warm_up + 1), 1.0) ** 2
    clipped_excess = min(max(excess / settings.band, -1.0), 1.0)
    growth = np.expm1(settings.multiplier_step_sizes[iteration] * clipped_excess)
    updated = max(0.0, multiplier + (multiplier + settings.multiplier_offset) * growth)
    return float32(updated), float32(multiplier * np.exp(settings.penalty * excess))


@kernel
def update_actor(settings, iteration, actor, gradient):
    """Take a projected Adam step on `actor`: the rows θ, its average and Adam's two moments."""
    theta, average, first_moment, second_moment = actor[0], actor[1], actor[2], actor[3]
    b1 = settings.adam_b1
    b2 = settings.adam_b2
    correction = float32((1 - b2 ** (iteration + 1)) ** 0.5 / (1 - b1 ** (iteration + 1)))
    step_size = settings.actor_step_sizes[iteration]
    weight_decay = settings.weight_decays[iteration]
    radius = settings.radii[iteration]
    average_step = ONE / (ONE + settings.average_fraction * float32(iteration))
    # The small constants keep the moments out of the subnormal range, which is slow.
    for pair in range(len(theta)):
        first_moment[pair] = b1 * first_moment[pair] + (ONE - b1) * gradient[pair] + float32(1e-30)
        square = (ONE - b2) * gradient[pair] * gradient[pair] + float32(1e-30)
        second_moment[pair] = b2 * second_moment[pair] + square
    for pair in range(len(theta)):
        direction = correction * first_moment[pair] / np.sqrt(second_moment[pair])
        updated = theta[pair] + step_size * (direction - weight_decay * theta[pair])
        theta[pair] = min(max(updated, -radius), radius)
    for pair in range(len(theta)):
        average[pair] += average_step * (theta[pair] - average[pair])
