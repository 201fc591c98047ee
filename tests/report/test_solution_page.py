import jax
import numpy as np
import pytest
from matplotlib.figure import Figure

import jaxrisk
from jaxrisk.policies.trained_network import TrainedNetworkPolicy
from jaxrisk.report.policy_plots import plot_policy

TABLE = """\
state,action,next_state,probability,reward
<b>,sure,<b>,1,1
<b>,bet,<b>,0.5,0
<b>,bet,<b>,0.5,4
"""


def test_report_escapes_labels_and_is_removed_with_its_policy(cli, write, tmp_path):
    arguments = "solve", write(TABLE), "--horizon", 4, "--out", tmp_path / "out"
    summary = cli(*arguments, "--min-cvar", 3.5, "--tail", 0.2, "--report", "--json").json
    page = (tmp_path / "out/report.html").read_text("utf-8")
    assert summary["report"].endswith("report.html")
    assert "This policy is feasible" in page
    assert "<b>" not in page
    assert page.count("data:image/png") == 2
    assert cli(*arguments).status == 0
    assert not (tmp_path / "out/report.html").exists()
    assert "--out" in cli(*arguments[:-2], "--report").err
    assert "simulator" in cli(*arguments, "--report", "--feature", "x").err


def test_network_is_plotted_over_feature_that_sets_its_action():
    problem = jaxrisk.simulator(
        lambda key: {"idle": 0.0, "speed": 0.0},
        lambda state, action, key: (
            dict(zip(state, jax.random.normal(key, (2,)), strict=True)),
            0.0,
            False,
        ),
        actions=jaxrisk.Box(-np.inf, np.inf),
        discount=0.9,
        standardize=False,
    )
    network = jaxrisk.NormalizedPolicy(jaxrisk.MLP(0))
    params = network.init(problem)._replace(noise=0.0)
    params.network["output"] = np.array([[0], [2**-0.5], [0]])  # The action equals the speed.
    policy = TrainedNetworkPolicy(problem, network, params)
    model = jaxrisk.Model.from_problem(problem)
    figure = Figure(layout="constrained")
    plot_policy(figure, model, policy, [])
    (axes,) = figure.axes
    assert axes.get_xlabel() == "speed"
    np.testing.assert_allclose(*axes.lines[0].get_data(), atol=1e-5)
    with pytest.raises(jaxrisk.InputError, match="speed"):
        plot_policy(figure, model, policy, ["sped"])
