"""Regression tests for input files that could be misread, and for common file formats."""

import io
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxrisk
from jaxrisk.cli.app import main

HEADER = "state,action,next_state,probability,reward\n"
MACHINE_MEAN = 59.41320293
"""The mean return in percent.csv under the uniform policy, at discount 0.9."""
MODELS_DIRECTORY = Path(__file__).parent / "models"


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("float_labels.csv --discount 0.9", {"mean": 10}),
        ("ignored_column.csv --discount 0.9", {"variance": 25}),
        ("negative_rounding.csv --discount 1", {"mean": 1.4}),
        ("fractions.csv --discount 1", {"mean": 1.5}),
        ("percent.csv --discount 0.9", {"mean": MACHINE_MEAN}),
    ],
)
def test_evaluate_parses_unusual_numbers_and_columns(run, command, expected):
    report = run(f"evaluate {command}").json
    assert {key: report[key] for key in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("solve fault_cases.py:all_actions_forbidden", "every action of state 2"),
        ("evaluate misspelled_state.csv --discount 0.9", "'casse' has no rows, but 'cassé' has"),
        ("evaluate leading_zero.csv --discount 0.9", "'01' and '1' may be one id or two"),
        ("evaluate dot_thousands.csv --discount 0.9", "'1.500' is ambiguous"),
    ],
)
def test_cli_rejects_ambiguous_model(run, command, message):
    outcome = run(command)
    assert outcome.status == 2, outcome.err
    assert message in outcome.err


@pytest.mark.parametrize(
    ("state", "next_state", "expected"),
    [
        ("0.5", "5e-1", "merged"),
        ("0.5", "0.50", "merged"),
        ("0", "5.551115123125783e-17", "merged"),
        ("1", "0.9999999999999999", "merged"),
        ("0.3", "0.30000001192092896", "rejected"),
        ("broken", "brokn", "rejected"),
        ("broken", "borken", "rejected"),
        ("in stock", "in_stock", "rejected"),
        ("s1", "s01", "rejected"),
        ("1000", '"1,000"', "rejected"),
        ("s1", "s10", "terminal"),
        ("s1", "s-1", "terminal"),
        ("1 11", "11 1", "terminal"),
        ("Stage II", "Stage III", "terminal"),
        ("0.0", "-0.0", "merged"),
        ("working", "wurking", "rejected"),
        ("close", "closed", "terminal"),
        ("stage a", "stage b", "terminal"),
        ("1234567890123456", "1234567890123457", "terminal"),
    ],
)
def test_load_merges_rejects_or_distinguishes_similar_labels(write, state, next_state, expected):
    path = write(f"{HEADER}7.25,go,{state},1,0\n{state},go,{next_state},1,1\n")
    if expected == "rejected":
        with pytest.raises(jaxrisk.InputError, match="spell them identically"):
            jaxrisk.load(path, discount=0.5)
    else:
        mean = jaxrisk.evaluate(jaxrisk.load(path, discount=0.5, start=state)).mean
        assert mean == {"merged": 2, "terminal": 1}[expected]


@pytest.mark.parametrize("pattern", ["1.{}", '"0,{}"'])
def test_load_does_not_merge_section_numbers(write, pattern):
    rows = (
        f"{pattern.format(index)},go,{pattern.format(index + 1)},1,1\n" for index in range(1, 10)
    )
    with pytest.raises(jaxrisk.InputError, match="may be two names"):
        jaxrisk.load(write(HEADER + "".join(rows)), discount=0.9)


def test_cli_reports_terminal_states_and_ignored_columns(cli, write):
    path = write("state,action,next_state,probability,reward,Done\na,go,b,1,1,no\n")
    for command in ("evaluate", "solve"):
        outcome = cli(command, path, "--discount", 1)
        assert "Terminal states: b\nIgnored columns: Done\n" in outcome.out


@pytest.mark.parametrize("name", ["cp1252.csv", "utf-16.txt", "model.xlsx", "model.parquet"])
def test_load_builds_the_same_model_from_every_file_format(tmp_path, name):
    table = pd.read_csv(MODELS_DIRECTORY / "percent.csv")
    table["probability"] = table["probability"].str.rstrip("%").astype(float) / 100
    path = tmp_path / name
    if path.suffix == ".xlsx":
        with pd.ExcelWriter(path) as workbook:
            pd.DataFrame({"notes": ["none"]}).to_excel(workbook, sheet_name="Notes")
            table.to_excel(workbook, sheet_name="Model", startrow=2, index=False)
    elif path.suffix == ".parquet":
        table.to_parquet(path)
    else:
        table.to_csv(path, sep="\t", encoding=path.stem, index=False, lineterminator="\r\n")
    model = jaxrisk.load(path, discount=0.9)
    assert list(model.labels.states) == ["réglé", "cassé"]
    assert jaxrisk.evaluate(model).mean == pytest.approx(MACHINE_MEAN)
    path.write_bytes(path.read_bytes()[:30])
    with pytest.raises(jaxrisk.InputError, match=name):
        jaxrisk.load(path, discount=0.9)


def test_from_arrays_accepts_the_action_axis_last():
    rng = np.random.default_rng(0)
    transitions = rng.dirichlet(np.ones(3), (2, 3))
    for rewards in (rng.normal(size=(3, 2)), rng.normal(size=(2, 3, 3))):
        moved_transitions = np.moveaxis(transitions, 0, -1)
        moved_rewards = np.moveaxis(rewards, 0, -1) if rewards.ndim == 3 else rewards
        expected = jaxrisk.evaluate(jaxrisk.from_arrays(transitions, rewards, discount=0.9))
        actual = jaxrisk.evaluate(
            jaxrisk.from_arrays(moved_transitions, moved_rewards, discount=0.9)
        )
        assert actual == expected


def test_from_arrays_errors_state_the_remedy():
    with pytest.raises(jaxrisk.InputError, match="give the reward −inf to forbid"):
        jaxrisk.from_arrays(np.zeros((1, 2, 2)), np.zeros(2), discount=0.9)
    with pytest.raises(jaxrisk.InputError, match="subtract 1"):
        jaxrisk.from_arrays(np.eye(2), [0, 1], s_indices=[1, 2], a_indices=[1, 1], discount=0.9)


def test_report_rejects_damaged_results(cli, tmp_path):
    path = Path(
        shutil.copy(
            MODELS_DIRECTORY.parents[1] / "data/results-format-2.nc", tmp_path / "results.nc"
        )
    )
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    outcome = cli("report", tmp_path)
    assert outcome.status == 2, outcome.err
    assert "is damaged" in outcome.err


def test_cli_escapes_labels_for_a_cp1252_pipe(write, monkeypatch):
    pipe = io.TextIOWrapper(io.BytesIO(), "cp1252")
    path = write(f"{HEADER}状態,go,end,1,1\n")
    monkeypatch.setattr(sys, "stdout", pipe)
    monkeypatch.setattr(sys, "argv", ["jaxrisk", "solve", str(path), "--discount", "1"])
    with pytest.raises(SystemExit, match="0"):
        main()
    pipe.flush()
    assert rb"\u72b6\u614b" in pipe.buffer.getvalue()
