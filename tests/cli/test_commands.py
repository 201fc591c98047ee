"""End-to-end tests of the commands: their output, their files and their exit codes."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from example_models import GAMBLE_CSV

TINY_SWEEP = ["--set", "seeds=2", "--set", "transitions=1e3", "--set", "gradient.rollout_length=16"]
PNG_SIGNATURE = b"\x89PNG"


def test_solve_finds_stochastic_optimum_and_saves_it(cli, write, tmp_path):
    model_arguments = [write(GAMBLE_CSV), "--discount", 0.9]
    output_directory = tmp_path / "a" / "b"
    result = cli(
        "solve", *model_arguments, "--max-variance", 2, "--out", output_directory, "--json"
    )
    assert (result.status, result.err) == (0, "")
    solution = result.json
    assert solution["feasible"] is True
    assert solution["optimal"] is False
    assert solution["mean"] > 1.438
    assert solution["variance"] <= 2
    assert solution["algorithm"] == "exact"
    assert solution["neutral_mean"] == 2
    assert solution["seconds"] > 0

    policy_path = output_directory / "policy.csv"
    assert [line[:4] for line in policy_path.read_text().splitlines()] == ["stat", "1,1,", "1,2,"]
    evaluation = cli("evaluate", *model_arguments, "--policy", policy_path, "--json").json
    assert evaluation["mean"] == pytest.approx(solution["mean"])
    assert evaluation["variance"] == pytest.approx(solution["variance"])


def test_solve_exits_3_with_least_infeasible_policy(cli, write):
    # The action's label would be a color in Rich's markup.
    model_path = write(GAMBLE_CSV.replace("1,1,2,1,1", "1,[red],2,0.5,0\n1,[red],2,0.5,2"))
    budget = ["--seeds", 2, "--transitions", "2e6"]
    result = cli("solve", model_path, "--horizon", 1, "--max-variance", 0.5, *budget)
    assert result.status == 3
    assert "proved infeasible" in result.out
    assert "[red]" in result.out
    assert "variance      1\n" in result.out
    assert "constraint    variance <= 0.5\n" in result.out


@pytest.mark.trains
def test_solve_and_evaluate_label_average_reward_statistics(cli, write, tmp_path):
    model_path = write(GAMBLE_CSV.replace(",2,1,1", ",1,1,1").replace(",2,0.5", ",1,0.5"))
    options = ["--algorithm", "rs-ac", "--seeds", 8, "--transitions", "2e6", "--out", tmp_path]
    result = cli("solve", model_path, "--average", "--max-variance", 2, *options)
    assert result.status == 0
    assert "rs-ac" in result.out
    assert "mean and variance are of the long-run per-step reward" in result.out

    policy_path = tmp_path / "policy.csv"
    evaluation = cli("evaluate", model_path, "--average", "--policy", policy_path, "--json").json
    assert evaluation["quantity"] == "long-run per-step reward"
    assert evaluation["discount"] is None
    bet_probability = evaluation["mean"] - 1
    assert 0.41 < bet_probability < 0.4385
    assert evaluation["variance"] == pytest.approx(5 * bet_probability - bet_probability**2)


def test_solve_reports_sharpe_ratio_at_variance_floor(cli):
    command = ["solve", "gamble", "--maximize", "sharpe", "--seeds", 8]
    assert "The variance is at its floor" in cli(*command).out
    solution = cli(*command, "--risk-free", 1, "--json").json
    assert not solution["on_floor"]
    # The ratio is p / √(5p − p²) for the bet probability p, and is highest at p = 1.
    assert solution["sharpe"] == pytest.approx(0.5, abs=1e-3)


def test_solve_with_tail_constraint_replaces_earlier_policy(cli, tmp_path):
    cli("solve", "gamble", "--out", tmp_path)
    options = ["--tail", 0.5, "--out", tmp_path, "--json"]
    solution = cli("solve", "gamble", "--min-cvar", 0.5, *options).json
    assert [path.name for path in tmp_path.glob("[!.]*")] == ["policy.npz"]
    assert (solution["min_cvar"], solution["tail"]) == (0.5, 0.5)
    unused_settings = {"max_variance", "min_evar", "aversion", "level"}
    assert unused_settings.isdisjoint(solution)

    evaluation = cli("evaluate", "gamble", "--policy", solution["policy"], *options).json
    assert [evaluation[key] for key in ("mean", "var", "cvar")] == pytest.approx([1.5, 1, 0.5])
    rows = np.loadtxt(tmp_path / "distribution.csv", delimiter=",", skiprows=1)
    np.testing.assert_allclose(rows, [[0, 0.25], [1, 0.5], [4, 0.25]])
    assert (tmp_path / "distribution.png").read_bytes().startswith(PNG_SIGNATURE)


def test_frontier_saves_table_plot_and_policies(cli, write, tmp_path):
    model_arguments = [write(GAMBLE_CSV), "--discount", 0.9]
    result = cli("frontier", *model_arguments, "--points", 5, "--seeds", 12, "--out", tmp_path)
    assert result.status == 0
    assert "best found" in result.out
    assert "optimal" not in result.out
    assert (tmp_path / "frontier.png").read_bytes().startswith(PNG_SIGNATURE)

    table = pd.read_csv(tmp_path / "frontier.csv")
    np.testing.assert_allclose(table["std"], np.linspace(0, 2, 5), atol=3e-3)
    bet_probability = table["mean"] - 1
    expected_variance = 5 * bet_probability - bet_probability**2
    np.testing.assert_allclose(table["variance"], expected_variance, atol=1e-9)
    policy_path = tmp_path / table["policy"][2]
    evaluation = cli("evaluate", *model_arguments, "--policy", policy_path, "--json").json
    assert evaluation["mean"] == pytest.approx(table["mean"][2])


def test_evaluate_defaults_to_uniform_policy(cli):
    assert "mean          1.5\nvariance      2.25\n" in cli("evaluate", "gamble").out


@pytest.mark.trains
def test_run_quickstart_trades_mean_for_variance(cli):
    result = cli("run", "quickstart", "--set", "Seeds=32", "--set", "algorithm=SPSA", "--json")
    groups = result.json["groups"]
    bounds = np.array([group["settings"]["risk.max_variance"] for group in groups])
    means = np.array([group["mean"] for group in groups])
    variances = np.array([group["variance"] for group in groups])
    assert (result.json["runs"], result.json["diverged"]) == (128, 0)
    assert (np.diff(means) > 0.2).all()
    assert (np.diff(variances) > 0.5).all()
    assert (variances < 1.15 * bounds).all()


def test_run_saves_labeled_results_over_problems_and_settings(cli, write, tmp_path):
    config_path = write(
        "[problem]\nname = 'gamble'\nprize = [8, 4]\nsure = [1, 0, 2]\nhorizon = 2\n"
        "[actor]\nstep.scale = 0\n[risk]\nmax_variance = [inf, 3]\n",
        "sweep.toml",
    )
    result = cli("run", config_path, *TINY_SWEEP, "--out", tmp_path)
    assert result.status == 0
    assert "24 runs, 0 diverged" in result.out

    results = xr.load_dataset(tmp_path / "results.nc")
    expected_dimensions = "problem.prize", "problem.sure", "risk.max_variance", "seed"
    assert results["policy"].dims[:4] == expected_dimensions
    assert results["state"].values.tolist() == ["choose", "end"] * 2
    assert results["time"].values.tolist() == [0, 0, 1, 1]
    assert results["problem.prize"].values.tolist() == [8, 4]
    uniform_policy_mean = results["problem.prize"] / 4 + results["problem.sure"] / 2
    assert abs(results["mean"] - uniform_policy_mean).max() < 1e-12


def test_run_does_not_resume_after_model_or_horizon_changes(cli, write, tmp_path):
    model_path = write(GAMBLE_CSV)
    config_path = write("problem = { name = 'table.csv', discount = 0.9 }", "sweep.toml")
    command = ["run", config_path, *TINY_SWEEP, "--out", tmp_path / "out"]
    assert cli(*command).status == 0
    assert cli(*command).status == 0

    changed_horizon_result = cli(*command, "--set", "problem.horizon=3")
    model_path.write_text(GAMBLE_CSV.replace(",4", ",5"))
    changed_model_result = cli(*command)
    for result in (changed_horizon_result, changed_model_result):
        assert result.status == 2
        assert "belongs to a different experiment" in result.err


def test_list_includes_every_registry(cli):
    listing = cli("list").out
    for name in ("gridworld", "spsa", "sf", "variance", "quickstart"):
        assert name in listing
    expected_configs = {"gamble", "paper", "portfolio", "quickstart", "traffic"}
    assert set(cli("list", "--json").json["configs"]) == expected_configs


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run quickstar", "did you mean 'quickstart'"),
        ("run nowhere/x.toml", "cannot read nowhere/x.toml"),
        ("run table.csv", "table.csv is not valid TOML"),
        ("run quickstart --set seed=3", "did you mean 'seeds'"),
        ("run quickstart --set max_variance=3", "did you mean 'risk.max_variance'"),
        ("run quickstart --set problem.hazzard=0", "did you mean 'hazard'"),
        ("run quickstart --set problem=gamble", "did you mean 'problem.name'"),
        ("run quickstart --set problem.hazard=2", "hazard should be less than or equal to 1"),
        ("run quickstart --set gradient.size={log=[0,1],count=3}", "greater than 0"),
        ("run quickstart --set gradient.size={log=[1,2]}", "needs one scale and a count"),
        ("run quickstart --set sobol.gradient.size=[1,2]", "needs a range"),
        ("run quickstart --set sobol.gradient.size.log=[1,2]", "sobol.samples should be"),
        ("run quickstart --set linked_2.gradient.size=[1,2]", "unknown config key"),
        ("run quickstart --set linked.algorithm=['sf']", "is also swept"),
        ("run quickstart --set linked=3", "table of lists"),
        ("run quickstart --set seeds=[1,2]", "seeds should be a valid integer"),
        ("run quickstart --set gradient.to_go=true", "unknown setting 'gradient.to_go'"),
        ("run quickstart --processes 2", "needs all of"),
        ("run quickstart --processes 2 --process 2 --coordinator 127.0.0.1:1", "from 0 to 1"),
        ("report .", "there is no results.nc"),
        ("report table.csv", "is not a results file"),
        ("run quickstart --set seeds=many", "seeds should be a valid integer"),
        ("run quickstart --set seeds", "KEY=VALUE"),
        ("run quickstart --set risk.max_variance=[]", "risk.max_variance needs a list"),
        ("run quickstart --set algorithm=spas", "did you mean 'spsa'"),
        ("run quickstart --out table.csv", "cannot write table.csv"),
        ("run quickstart --set algorithm=rs-ac", "set average=True"),
        ("run quickstart --set problem.average=true --set problem.horizon=3", "neither"),
        ("solve access-control --algorithm score", "the problem has average=True"),
        ("solve gamble --algorithm pifa --horizon 2", "no horizon"),
        ("solve gridworld --horizon 20 --algorithm sf-newton", "at most 512 policy parameters"),
        ("solve gamble --maximize sharp", "did you mean 'sharpe'"),
        ("solve gamble --maximize sharpe --algorithm mvpi", "only that of the per-step reward's"),
        ("solve gamble --risk-free 1", "goes with the objective 'sharpe'"),
        ("solve gamble --max-variance 1 --max-std 1", "not both"),
        ("solve gamble --max-variance 1 --min-mean 1", "goes with the objective 'mean'"),
        ("solve gamble --max-std -1", "max_std should be greater than or equal to 0"),
        ("frontier gamble --points 1", "points should be"),
        ("solve gridwold", "did you mean 'gridworld'"),
        ("solve gamble --max-variance -1", "max_variance should be greater than or equal to 0"),
        ("solve gamble --max-variance nan", "max_variance should be"),
        ("solve gamble --transitions 5", "one iteration"),
        ("solve gamble --seeds 0", "seeds should be"),
        ("solve garnet --discount 1", "never ends"),
        ("evaluate garnet --discount 1", "never ends"),
        ("evaluate table.csv", "needs a discount or a horizon"),
        ("evaluate table.csv --discount 90", "discount should be less than or equal to 1"),
        ("evaluate table.csv --discount 1 --start 7", "unknown state '7'"),
        ("evaluate gamble --horizon 0", "horizon should be"),
        ("evaluate gamble --horizon 1000000000", "past the limit"),
        ("evaluate gamble --policy none.csv", "cannot read none.csv"),
        ("evaluate .", "cannot read ."),
        ("solve gamble --maximize cvar --tail 0", "tail should be greater than 0"),
        ("solve gamble --maximize chance --level 1", "are better, so minimize it"),
        ("solve gamble --max-chance 0.1", "needs the setting level"),
        (
            "solve gamble --maximize sharpe --min-cvar 1",
            "accepts a constraint only on the variance",
        ),
        ("solve access-control --tail 0.1", "give a discount or a horizon"),
        ("solve gamble --maximize cvar --algorithm pifa", "use cvar-ac"),
        ("solve traffic --algorithm exact", "require a problem with a known model"),
        ("evaluate traffic --start 1", "takes no start"),
    ],
)
def test_cli_exits_2_with_one_line_on_invalid_input(cli, write, monkeypatch, command, message):
    monkeypatch.chdir(write(GAMBLE_CSV).parent)
    result = cli(*command.split())
    assert (result.status, result.out) == (2, ""), result.err
    assert result.err.count("\n") == 1
    assert message in result.err
