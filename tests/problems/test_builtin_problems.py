"""The dynamics of the built-in problems."""

import jax
import numpy as np
import pytest
from assertions import assert_mean_close
from jax_helpers import jit_unoptimized

import jaxrisk

KEY = jax.random.key(0)


def sample_initial_state(problem):
    return jax.tree.map(lambda leaf: leaf[0], problem.reset(KEY, 1))


def test_garnet_successors_are_distinct_and_uniform():
    mdp = jaxrisk.load("garnet", states=6, actions=500, outcomes=4).problem
    successors = np.sort(mdp.next_state.reshape(-1, 4).astype(int))
    assert (np.diff(successors) > 0).all()
    # A state is a successor of one of the 3,000 pairs with probability 2/3.
    count_std = np.sqrt(3000 * 2 / 3 * 1 / 3)
    np.testing.assert_allclose(np.bincount(successors.ravel()), 2000, atol=4.5 * count_std)


def test_garnet_features_are_distinct_bit_vectors_with_one_block_per_action():
    features = jaxrisk.load("garnet", states=56, bits=8, ones=3).problem.features
    assert len(np.unique(features.critic, axis=0)) == 56
    assert set(features.critic.sum(axis=1)) == {3}
    np.testing.assert_array_equal(features.policy[5], np.kron(np.eye(4), features.critic[5]))


@pytest.mark.parametrize(
    ("route_row", "mean", "variance"), [(0, -5 - 4 * 0.4, 4 * 16 * 0.09), (2, -9, 0)]
)
def test_gridworld_route_has_closed_form_moments(route_row, mean, variance):
    model = jaxrisk.load("gridworld")

    def choose_move(state_name):
        if state_name == "r0c5":  # The terminal state has only action 0.
            return "right"
        if state_name.endswith("c5"):
            return "up"
        return "down" if int(state_name[1]) < route_row else "right"

    actions = [model.labels.actions.index(choose_move(name)) for name in model.labels.states]
    assert jaxrisk.evaluate(model.problem, np.eye(3)[actions]) == pytest.approx((mean, variance))


def test_traffic_step_matches_loop_implementation():
    problem = jaxrisk.load("traffic", size=3).problem
    rng = np.random.default_rng(0)
    state = sample_initial_state(problem)
    queue, red_time = map(np.array, state.state)
    sampled_arrivals = np.asarray(problem.noise(KEY, 2000))
    assert_mean_close(sampled_arrivals.swapaxes(1, 2).reshape(-1, 4), [0.5, 0.5, 0.025, 0.025])
    step = jit_unoptimized(problem.step)
    heading_offsets = [(0, 1), (0, -1), (1, 0), (-1, 0)]
    for arrivals in 2 * sampled_arrivals[:12] + 1:
        action = rng.integers(2, size=(3, 3))
        previous_queue = queue.copy()
        for heading, row, column in np.ndindex(queue.shape):
            down, right = heading_offsets[heading]
            is_green = action[row, column] == heading // 2
            red_time[heading, row, column] = 0 if is_green else red_time[heading, row, column] + 1
            if is_green and previous_queue[heading, row, column]:
                queue[heading, row, column] -= 1
                if 0 <= row + down < 3 and 0 <= column + right < 3:
                    queue[heading, row + down, column + right] += 1
            if not (0 <= row - down < 3 and 0 <= column - right < 3):
                queue[heading, row, column] += arrivals[heading, column if down else row]
        state, reward, _ = step(state, action, arrivals)
        np.testing.assert_array_equal(state.state, [queue, red_time])
        cost = queue + red_time
        assert reward == pytest.approx(-0.3 * cost[:2].sum() - 0.2 * cost[2:].sum())


@pytest.mark.parametrize(("default_uniform", "gross_return"), [(0.5, 1.1), (0.0, 0)])
def test_portfolio_investment_pays_out_or_defaults_at_maturity(default_uniform, gross_return):
    problem = jaxrisk.load("portfolio").problem
    state = sample_initial_state(problem)
    rewards = []
    for action in (1, 0, 0, 0, 0):
        state, reward, _ = problem.step(state, np.array(action), np.array([default_uniform, 0.0]))
        rewards.append(reward)
    wealth = np.exp(np.cumsum(rewards))
    expected = [0.8 * 1.001**4 + 0.2, 0.8 * 1.001**5 + 0.2 * gross_return]
    assert wealth[3:] == pytest.approx(expected)
