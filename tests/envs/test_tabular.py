"""Construction and stacking of tabular MDPs."""

import jax
import numpy as np
import pytest
from example_models import make_random_mdp

import jaxrisk


def test_from_outcomes_marks_states_without_reachable_reward_as_terminal():
    # State 1 leads to a reward, states 2 and 3 form a zero-reward cycle, and 4 has no outcomes.
    mdp = jaxrisk.from_outcomes(
        state=[0, 0, 1, 2, 3],
        action=[0, 1, 0, 0, 0],
        next_state=[2, 4, 0, 3, 2],
        probability=1,
        reward=[1, 0, 0, 0, 0],
        discount=1,
    )
    assert mdp.terminal.tolist() == [False, False, True, True, True]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"probability": [0.5, 0.4]}, "state 0, action 0 sum to 0.9"),
        ({"probability": [1.5, -0.5]}, "has the probability -0.5"),
        ({"probability": [np.nan, 1]}, "has the probability nan"),
        ({"probability": [0.2, 0.3, 0.5]}, "broadcast"),
        ({"reward": np.inf}, "reward inf"),
        ({"reward_noise": -1}, "reward_noise -1"),
        ({"next_state": [0, 0.5]}, "next_state 0.5 is not an index"),
        ({"next_state": [0, 10**9]}, "past the limit"),
        ({"discount": 1.01}, "discount should be less than or equal to 1"),
        ({"start": 2}, "start must be a state from 0 to 1"),
        ({"start": [0.5, 0.6]}, "start distribution sum to 1.1"),
    ],
)
def test_from_outcomes_rejects_invalid_arguments(overrides, message):
    valid = {"next_state": [0, 1], "probability": [0.5, 0.5], "reward": 1, "discount": 0.9}
    with pytest.raises(jaxrisk.InputError, match=message):
        jaxrisk.from_outcomes(0, 0, **valid | overrides)


def test_stack_preserves_the_moments_of_every_mdp():
    noiseless_mdp = jaxrisk.load("garnet", states=4, actions=3, reward_noise=0).problem
    mdps = [
        make_random_mdp(0, max_outcomes=30),
        noiseless_mdp,
        make_random_mdp(1, 0.5, [0.5, 0.5, 0, 0]),
    ]
    batch = jaxrisk.stack(mdps)
    for index, mdp in enumerate(mdps):
        member = jax.tree.map(lambda leaf, index=index: leaf[index], batch)
        np.testing.assert_allclose(jaxrisk.evaluate(member), jaxrisk.evaluate(mdp), rtol=1e-12)


def test_stack_rejects_different_horizons():
    mdp = jaxrisk.load("garnet", states=4, actions=3).problem
    with pytest.raises(jaxrisk.InputError, match="one size"):
        jaxrisk.stack([mdp, jaxrisk.with_horizon(mdp, 2)])
