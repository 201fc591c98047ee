"""Reference implementations in plain NumPy, independent of the library's algorithms.

`columns` are the outcome arrays that `jaxrisk.from_outcomes` takes, as a dict.
"""

import numpy as np

import jaxrisk


def softmax(logits, mask=True):
    """Return the softmax over the last axis, with probability 0 outside `mask`."""
    weights = np.exp(np.asarray(logits, float)) * mask
    return weights / weights.sum(axis=-1, keepdims=True)


def solve_raw_moments(columns, policy, discount):
    """Return E G and E G² of the return G from each state, by solving their Bellman equations."""
    state = columns["state"]
    next_state = columns["next_state"]
    reward = columns["reward"]
    probability = policy[state, columns["action"]] * columns["probability"]
    state_count = len(policy)
    transitions = np.zeros((state_count, state_count))
    np.add.at(transitions, (state, next_state), probability)

    def solve_values(outcome_reward, factor):
        state_reward = np.bincount(state, probability * outcome_reward, state_count)
        return np.linalg.solve(np.eye(state_count) - factor * transitions, state_reward)

    mean = solve_values(reward, discount)
    squared_reward = reward**2 + columns.get("reward_noise", 0) ** 2
    cross_term = 2 * discount * reward * mean[next_state]
    return mean, solve_values(squared_reward + cross_term, discount**2)


def sample_reference_transition(mdp, probabilities, state, words):
    """Return (action, reward, next state) by inverse CDF sampling from two random uint32 words."""
    action = np.searchsorted(np.cumsum(probabilities), words[0] / 2**32)
    rows = np.flatnonzero(mdp.pair == state * len(probabilities) + action)
    row = rows[np.searchsorted(np.cumsum(mdp.probability[rows]), words[1] / 2**32)]
    return action, mdp.reward[row], mdp.next_state[row]


def enumerate_returns(columns, policy, discount, steps, state=0):
    """Return the distribution of the return from `state`, by enumerating all trajectories.

    `policy(state, time, earned)` returns action probabilities, where `earned` is the discounted
    return so far. Trajectories are truncated after `steps` steps.
    """
    active = [(state, 0.0, 1.0)]
    terminated = []
    for time in range(steps):
        extended = []
        for state, earned, path_probability in active:
            rows = np.flatnonzero(columns["state"] == state)
            if not len(rows):
                terminated.append((state, earned, path_probability))
                continue
            action_probabilities = policy(state, time, earned)
            for row in rows:
                action_probability = action_probabilities[columns["action"][row]]
                if not action_probability:
                    continue
                total = earned + discount**time * columns["reward"][row]
                probability = path_probability * action_probability * columns["probability"][row]
                extended.append((columns["next_state"][row], total, probability))
        active = extended
    _, returns, probabilities = np.transpose(active + terminated)
    return jaxrisk.measures.Distribution(returns, probabilities)
