"""Small tabular models that several test modules use."""

import numpy as np

import jaxrisk

GAMBLE_CSV = """\
idstatefrom,idaction,idstateto,probability,reward
1,1,2,1,1
1,2,2,0.5,0
1,2,2,0.5,4
"""
GAMBLE_OPTIMAL_PROBABILITY = (5 - 17**0.5) / 2
"""The probability p of the risky action for which the gamble's variance 5p − p² equals 2."""

RECOVERY_OUTCOMES = {
    "state": np.array([0, 0, 1, 1, 1]),
    "action": np.array([0, 0, 0, 1, 1]),
    "next_state": np.array([1, 1, 2, 2, 2]),
    "probability": np.array([0.25, 0.75, 1, 0.5, 0.5]),
    "reward": np.array([0.0, 10, 1, -3, 11]),
}
"""A random reward of 0 or 10, followed by a choice between a safe and a risky action.

The maximum CVaR of the worst half, 7.5, requires taking the risky action only after the reward 0.
"""


def make_random_outcomes(seed, states=4, actions=3, max_outcomes=6):
    """Return random columns for `jaxrisk.from_outcomes`.

    The model has varying outcome counts, repeated next states, unavailable actions and a terminal
    last state.
    """
    rng = np.random.default_rng(seed)
    terminal_state = states - 1
    rows = []
    for state in range(terminal_state):
        shuffled_actions = rng.permutation(actions)
        available_count = actions if state == 0 else rng.integers(1, actions)
        for action in shuffled_actions[:available_count]:
            outcome_count = rng.integers(2, max_outcomes + 1)
            next_states = [terminal_state, *rng.integers(states, size=outcome_count - 1)]
            probabilities = rng.dirichlet(np.full(outcome_count, 3))
            for next_state, probability in zip(next_states, probabilities, strict=True):
                reward = rng.normal(1, 2)
                rows.append((state, action, next_state, probability, reward, rng.random()))
    names = ("state", "action", "next_state", "probability", "reward", "reward_noise")
    return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))


def make_random_mdp(seed, discount=0.8, start=0, **sizes):
    """Return the model of `make_random_outcomes(seed, **sizes)`."""
    columns = make_random_outcomes(seed, **sizes)
    return jaxrisk.from_outcomes(**columns, discount=discount, start=start)
