"""Exported policies, and a reimplementation of saved ones that follows docs/formats.md."""

import csv
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest

import jaxrisk
from jaxrisk.policies.trained_network import TrainedNetworkPolicy

FORMATS_PAGE = Path(__file__).parents[2] / "docs/formats.md"
BOX = jaxrisk.Box([-1.0, 2.0, -np.inf, -np.inf], [3.0, np.inf, 1.0, np.inf])


def make_policy(actions, parametric_policy, horizon, observes_return):
    """Return a network policy with random parameters, whose features are its state."""
    problem = jaxrisk.simulator(
        lambda key: 5 + jax.random.normal(key, (3,)),
        lambda state, action, key: (3 * jax.random.normal(key, (3,)), state[0], False),
        actions=actions,
        discount=0.9,
        horizon=horizon,
    )
    if observes_return:
        problem = jaxrisk.with_threshold(problem, 2.0, 1.5)
    rng = np.random.default_rng(0)
    params = jax.tree.map(
        lambda leaf: np.float32(leaf + rng.uniform(-0.9, 0.9, leaf.shape)),
        parametric_policy.init(problem),
    )
    return TrainedNetworkPolicy(problem, parametric_policy, params)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "arguments",
    [
        (BOX, jaxrisk.NormalizedPolicy(), 10, True),
        (jaxrisk.Choices(3, (2,)), jaxrisk.NormalizedPolicy(), None, True),
        (BOX, jaxrisk.NetworkPolicy(), None, False),
        (4, jaxrisk.NetworkPolicy(jaxrisk.MLP(0)), 10, False),
    ],
)
def test_onnx_and_documented_formula_give_actions_of_policy(arguments, tmp_path):
    policy = make_policy(*arguments)
    rng = np.random.default_rng(1)
    keys = jax.random.split(jax.random.key(0), 50)
    inputs = {
        "features": rng.normal(0, 3, (50, 3)),
        "time": rng.integers(10, size=50),
        "earned": rng.normal(0, 3, 50),
        "noise": jax.vmap(
            lambda key: policy.parametric_policy.sample_noise(policy.problem, key, 1)[0]
        )(keys),
    }
    expected = jax.jit(jax.vmap(policy))(inputs["features"], keys, inputs["time"], inputs["earned"])

    jaxrisk.export(policy, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    feeds = {entry.name: np.float32(inputs[entry.name]) for entry in session.get_inputs()}
    np.testing.assert_allclose(session.run(["action"], feeds)[0], expected, atol=1e-4)

    policy.save(tmp_path / "policy.npz")
    namespace = {}
    exec(
        re.search(
            r"import numpy.*?def select_action.*?(?=```)", FORMATS_PAGE.read_text("utf-8"), re.S
        )[0],
        namespace,
    )
    space = policy.simulator.actions
    bounds = np.array([space.low, space.high]) if isinstance(space, jaxrisk.Box) else ()
    with np.load(tmp_path / "policy.npz") as file:
        rows = zip(*map(np.asarray, inputs.values()), strict=True)
        actions = [namespace["select_action"](file, *row, 0.9, *bounds) for row in rows]
    np.testing.assert_allclose(actions, expected, atol=1e-4)


def test_rules_give_actions_of_policy_that_observes_return(cli, write, tmp_path):
    table = write(
        "state,action,next_state,probability,reward\n=a,sure,=a,1,1\n=a,bet,=a,.5,0\n=a,bet,=a,.5,4\n"
    )
    model = jaxrisk.load(table, horizon=4)
    policy = jaxrisk.solve(model, min_cvar=3.5, tail=0.2).policy
    policy.save(tmp_path / "policy.npz")
    arguments = "--horizon", 4, "--policy", tmp_path / "policy.npz", "--out", tmp_path
    assert cli("export", table, *arguments).status == 0
    with (tmp_path / "rules.csv").open() as file:
        rules = list(csv.DictReader(file))
    assert {rule["state"] for rule in rules} == {"'=a"}
    assert {rule["action"] for rule in rules if rule["time"] == "2"} == {"sure", "bet"}
    for rule in rules:
        low, high = float(rule["earned_from"] or -99), float(rule["earned_below"] or 99)
        time = np.array(3 if rule["time"] == "later" else int(rule["time"]))
        rows = policy.get_component(int(rule["component"])).get_row_index(
            np.array(0), time, np.linspace(low, high, 7)[1:-1]
        )
        action = model.labels.actions.index(rule["action"])
        assert (policy.probabilities[rows, action] == float(rule["probability"])).all()
    assert "is an input" in cli("export", table, *arguments[:-1], table).err


def test_export_rejects_function():
    with pytest.raises(jaxrisk.InputError, match="only a trained policy"):
        jaxrisk.export(lambda state, key: jnp.zeros(()), "policy.onnx")
