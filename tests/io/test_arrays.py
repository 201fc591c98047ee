"""Models from transition and reward arrays, in memory and in .npz files."""

import numpy as np
import pytest
from scipy import sparse

import jaxrisk

RNG = np.random.default_rng(0)
P = RNG.dirichlet(np.ones(4), (3, 4))  # [actions, states, next states]
R = RNG.normal(size=(4, 3))  # [states, actions]
OUTCOME_REWARDS = np.broadcast_to(R.T[..., None], P.shape)
STATES, ACTIONS = np.indices((4, 3)).reshape(2, -1)


def compute_uniform_policy_mean(transitions=P, rewards=R):
    return np.linalg.solve(np.eye(4) - 0.9 * transitions.mean(axis=0), rewards.mean(axis=1))[0]


@pytest.mark.parametrize(
    ("transitions", "rewards", "options"),
    [
        (P, R, {}),
        (P.tolist(), OUTCOME_REWARDS, {}),
        (P.swapaxes(0, 1), R, {}),
        (P.swapaxes(0, 1), OUTCOME_REWARDS.swapaxes(0, 1), {}),
        ([sparse.csr_matrix(matrix) for matrix in P], sparse.csr_matrix(R), {}),
        (
            [sparse.coo_array(matrix) for matrix in P],
            [sparse.csr_array(matrix) for matrix in OUTCOME_REWARDS],
            {},
        ),
        (
            sparse.csr_array(P[ACTIONS, STATES]),
            R.ravel(),
            {"s_indices": STATES, "a_indices": ACTIONS},
        ),
    ],
)
def test_from_arrays_builds_the_same_model_from_every_layout(transitions, rewards, options):
    mdp = jaxrisk.from_arrays(transitions, rewards, discount=0.9, **options)
    assert jaxrisk.evaluate(mdp).mean == pytest.approx(compute_uniform_policy_mean(), rel=1e-12)


def test_from_arrays_masks_an_action_whose_reward_is_minus_infinity():
    rewards = R.copy()
    rewards[:, 2] = -np.inf
    transitions = P.copy()
    transitions[2, :2] = 0  # A masked action needs no valid distribution.
    mdp = jaxrisk.from_arrays(transitions, rewards, discount=0.9)
    assert jaxrisk.evaluate(mdp).mean == pytest.approx(compute_uniform_policy_mean(P[:2], R[:, :2]))
    with pytest.raises(jaxrisk.InputError, match="state 0, action 2 sum to 0,"):
        jaxrisk.from_arrays(transitions, R, discount=0.9)


def test_from_arrays_does_not_densify_sparse_matrices():
    identity = sparse.eye_array(200_000)  # 320 GB if it were dense.
    assert len(jaxrisk.from_arrays([identity], np.ones(200_000), discount=0.9).pair) == 200_000


def test_npz_with_equal_state_and_action_counts_requires_axis_order(cli, tmp_path):
    transitions = P[[0, 1, 2, 0]]
    rewards = R[:, [0, 1, 2, 0]]
    path = tmp_path / "model.npz"
    np.savez(path, Q=transitions.swapaxes(0, 1), R=rewards, beta=0.9)
    assert "could be (A, S, S) or (S, A, S)" in cli("evaluate", path).err
    report = cli("evaluate", path, "--axis-order", "state-first", "--json").json
    assert report["mean"] == pytest.approx(compute_uniform_policy_mean(transitions, rewards))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"arr_0": P, "arr_1": R}, "needs arrays named P and R, but has: arr_0, arr_1"),
        ({"P": P, "T": P, "R": R}, "both P and T"),
        ({"P": P, "R": R.T}, r"rewards need the shape \(4, 3\)"),
        ({"P": P[0], "R": R}, "transitions need the shape"),
        ({"P": P, "R": R * np.nan}, "reward nan"),
        ({"P": P, "R": np.array([None])}, "cannot read"),
        ({"P": P, "R": np.array(["a"])}, "array of numbers"),
    ],
)
def test_load_rejects_invalid_npz_and_names_the_cause(tmp_path, arrays, message):
    np.savez(tmp_path / "model.npz", **arrays)
    with pytest.raises(jaxrisk.InputError, match=message):
        jaxrisk.load(tmp_path / "model.npz", discount=0.9)
