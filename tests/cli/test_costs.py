import numpy as np
import pandas as pd
import pytest
import xarray as xr

import jaxrisk

TABLE = """\
state,action,next_state,probability,reward,Cost: Fuel,cost_wear
go,slow,end,1,1,1,3
go,fast,end,0.5,0,2,0
go,fast,end,0.5,6,8,0
"""


def test_solve_reports_costs_multipliers_and_bound(cli, write):
    arguments = "solve", write(TABLE), "--discount", 1, "--max-cost", "fuel=2", "--max-cost"
    summary = cli(*arguments, "wear=9", "--json").json
    assert summary["costs"]["fuel"]["mean"] == pytest.approx(2)
    assert summary["multipliers"]["max_cost.fuel"] == pytest.approx(0.5)
    assert summary["upper_bound"] == pytest.approx(1.5)
    assert "is optimal" in cli(*arguments, "wear=9").out
    status, out, _ = cli(*arguments, "wear=1")
    assert status == 3
    assert "proved infeasible" in out
    assert "given twice" in cli(*arguments, "fuel=3").err
    assert "NAME=X" in cli(*arguments, "wear:3").err


def test_evaluate_reports_highest_tail_of_cost(cli, write):
    costs = cli("evaluate", write(TABLE), "--discount", 1, "--tail", 0.5, "--json").json["costs"]
    assert (costs["fuel"]["mean"], costs["fuel"]["cvar"]) == (3, 5)


def test_frontier_saves_cost_columns(cli, write, tmp_path):
    options = "--against", "cost_fuel", "--max-cost", "wear=3", "--points", 3, "--out", tmp_path
    assert cli("frontier", write(TABLE), "--discount", 1, *options).status == 0
    table = pd.read_csv(tmp_path / "frontier.csv")
    np.testing.assert_allclose(table["mean"], 1 + (table["cost_fuel"] - 1) / 2)
    np.testing.assert_allclose(table["upper_bound"], table["mean"])


@pytest.mark.parametrize(
    ("header", "mean", "cost_names"),
    [("cost,note", -1, ()), ("reward,cost", 1, ("cost",)), ("cost,cost_fuel", -1, ("fuel",))],
)
def test_cost_column_is_negative_reward_only_without_reward(write, header, mean, cost_names):
    model = jaxrisk.load(write(f"from,action,to,prob,{header}\n0,a,1,1,1,2\n"), discount=1)
    assert (jaxrisk.evaluate(model).mean, model.problem.cost_names) == (mean, cost_names)


def test_noise_column_of_cost_signal_is_rejected(write):
    with pytest.raises(jaxrisk.InputError, match="cost_std is ambiguous"):
        jaxrisk.load(write("from,action,to,prob,reward,cost,cost_std\n0,a,1,1,1,2,3\n"), discount=1)


def test_cost_arrays_follow_layout_of_rewards(tmp_path):
    transitions = np.full((2, 2, 3), 0.5)  # (S, S, A)
    fuel = np.arange(12.0).reshape(2, 2, 3)
    np.savez(tmp_path / "model.npz", P=transitions, R=np.ones((2, 3)), cost_fuel=fuel, cost=[1, 3])
    costs = jaxrisk.evaluate_costs(jaxrisk.load(tmp_path / "model.npz", horizon=1))
    assert costs["fuel"]["mean"].value == pytest.approx(fuel[0].mean())
    assert costs["cost"]["mean"].value == 1


def test_sweep_stores_and_reports_costs(cli, write, tmp_path):
    write(TABLE)
    config = """\
algorithm = "reinforce"
seeds = 1
transitions = 1e4
problem = { name = "table.csv", discount = 1 }
risk.max_cost.fuel = [0.5, 9]
"""
    assert (
        cli("run", write(config, "sweep.toml"), "--out", tmp_path / "out", "--report").status == 0
    )
    results = xr.load_dataset(tmp_path / "out" / "results.nc")
    assert results["feasible"].values.ravel().tolist() == [False, True]
    np.testing.assert_allclose(results["mean"], 1 + (results["cost_fuel"] - 1) / 2)
    assert "<th>cost_fuel</th>" in (tmp_path / "out" / "report.html").read_text("utf-8")
