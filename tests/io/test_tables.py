"""Reading transition tables, initial distributions and policy tables."""

import os
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from example_models import GAMBLE_CSV

import jaxrisk
from jaxrisk.io import text
from jaxrisk.io.policy_table import read_policy_table
from jaxrisk.sweeps.config import build_grid

HEADER, *ROWS = GAMBLE_CSV.splitlines()
UNIFORM_MOMENTS = (1.5, 2.25)
"""The mean and variance of the return in `GAMBLE_CSV` under the uniform policy."""


def join_lines(*rows):
    return "\n".join(rows) + "\n"


@pytest.mark.parametrize(
    "table",
    [
        GAMBLE_CSV,
        GAMBLE_CSV.replace("\n", "\r\n"),
        GAMBLE_CSV.replace("\n", "\r"),
        GAMBLE_CSV.rstrip(),
        "\ufeff" + GAMBLE_CSV,
        GAMBLE_CSV.upper(),
        GAMBLE_CSV.replace(",", "\t"),
        GAMBLE_CSV.replace(",", " ,\t "),
        GAMBLE_CSV.replace(",", ";").replace(".", ","),
        GAMBLE_CSV.replace("0.5", '"0,5"'),
        GAMBLE_CSV.replace("0.5", "5E-1"),
        GAMBLE_CSV.replace("0.5", "0.4999"),
        GAMBLE_CSV.replace("\n", ",\n"),
        join_lines(HEADER, *(row + "," for row in ROWS)),
        join_lines('A "small, made-up model', "", HEADER, "", ROWS[0], ",,,,", *ROWS[1:], "  "),
        join_lines("," + HEADER, *(f"{index},{row}" for index, row in enumerate(ROWS))),
        join_lines(HEADER, *(f'"{index + 1}",{row}' for index, row in enumerate(ROWS))),
        GAMBLE_CSV.replace("reward", "Cost").replace(",1\n", ",-1\n").replace(",4", ",-4"),
        join_lines("from,action,to,prob,reward", *["1,1,2,0.33,1"] * 3, *ROWS[1:]),
        join_lines(HEADER, "caf\u00e9,1,x,1,1", "cafe\u0301,2,a\u200cb,.5,0", "caf\u00e9,2,x,.5,4"),
        join_lines(HEADER, *reversed(ROWS)),
        join_lines(HEADER, "1.0,1,02,1,1", "1,7,02,.5,0", "+1,7.0,02.0,.5,+4", "1,7,1,0,99"),
        join_lines(",".join(f'"{name}"' for name in HEADER.split(",")), *ROWS),
        join_lines("Reward,Probability,Next State,Action,State", "1,1,NA,hold,go", "0,.5,NA,bet,go")
        + "4,.5,NA,bet,go",
    ],
)
def test_load_builds_the_same_model_from_every_table_dialect(write, table):
    model = jaxrisk.load(write(table), discount=0.9)
    assert jaxrisk.evaluate(model.problem) == pytest.approx(UNIFORM_MOMENTS)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("", "needs a header row"),
        (join_lines(*ROWS), "needs a header row"),
        (HEADER, "no rows under its header"),
        (GAMBLE_CSV.replace("reward", "prize"), "either reward or cost, and has neither"),
        (GAMBLE_CSV.replace("0.5,4", "0.49,4"), "sum to 0.99"),
        (GAMBLE_CSV.replace("reward", "reward,Reward"), "two columns mean reward"),
        ("title\n\n" + GAMBLE_CSV.replace(",4", ",four"), "line 6: reward 'four' is not a finite"),
        (GAMBLE_CSV.replace(",4", ",nan"), "line 4: reward 'nan'"),
        (GAMBLE_CSV.replace(",4", ",1e999"), "line 4: reward '1e999'"),
        (GAMBLE_CSV.replace(",4", ""), "line 4: reward is empty"),
        (GAMBLE_CSV.replace("0.5", "0,5"), "line 3: the row has more cells"),
        (GAMBLE_CSV.replace(",4", ",4,5,6"), "line 4: the row has more cells"),
        (GAMBLE_CSV.replace(",4", ',"4,000"'), "line 4: reward '4,000' is ambiguous"),
        (join_lines(HEADER, '1,1,2,1,"4,000"'), "line 2: reward '4,000' is ambiguous"),
        (GAMBLE_CSV.replace(",4", ',"4'), "quote"),
        (GAMBLE_CSV.replace("0.5,4", "0.4,4"), "state 1, action 2 sum to 0.9"),
        (
            join_lines(HEADER, "low,1,Low,1,1"),
            "line 2: next_state 'Low' has no rows, but 'low' has",
        ),
        (
            join_lines(HEADER, "low,1,low,1,1", "LOW,2,low,1,1"),
            "line 3: no row leads to state 'LOW'",
        ),
        (join_lines(HEADER, "a\x1b[2J,1,b,1,1"), "control character"),
        (GAMBLE_CSV.encode("utf-16-le"), "save it as UTF-8"),
    ],
)
def test_load_rejects_invalid_table_and_names_the_file_and_cause(write, table, message):
    with pytest.raises(jaxrisk.InputError, match=message) as error:
        jaxrisk.load(write(table), discount=0.9)
    assert "table.csv" in str(error.value)


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zip"])
def test_load_reads_compressed_files_and_dataframes(write, tmp_path, monkeypatch, suffix):
    frame = pd.read_csv(write(GAMBLE_CSV))
    path = tmp_path / f"table.csv.{suffix}"
    frame.assign(note=" " * 1000).to_csv(path)
    for source in (path, frame, frame.set_index(["idstatefrom", "idaction"])):
        assert jaxrisk.evaluate(jaxrisk.load(source, discount=1).problem) == pytest.approx(
            UNIFORM_MOMENTS
        )
    with pytest.raises(jaxrisk.InputError, match="cannot read"):
        jaxrisk.load(write(path.read_bytes()[:-30], f"truncated.csv.{suffix}"), discount=1)
    monkeypatch.setattr(text, "MAX_BYTES", 1000)
    with pytest.raises(jaxrisk.InputError, match="past the limit"):
        jaxrisk.load(path, discount=1)


@pytest.mark.parametrize("member_count", [0, 2])
def test_read_text_rejects_zip_archive_without_exactly_one_member(tmp_path, member_count):
    path = tmp_path / "tables.zip"
    with zipfile.ZipFile(path, "w") as archive:
        for index in range(member_count):
            archive.writestr(f"{index}.csv", GAMBLE_CSV)
    with pytest.raises(jaxrisk.InputError, match=f"exactly one file, but has {member_count}"):
        text.read_text(path)


@pytest.mark.skipif(os.name != "posix", reason="these file names are invalid on Windows")
@pytest.mark.parametrize("name", ["*.csv", "[a].csv", "zip::a.csv", "file:a.csv", "~"])
def test_read_text_does_not_expand_special_characters_in_a_path(write, monkeypatch, name):
    monkeypatch.chdir(write("another file", "a.csv").parent)
    write(GAMBLE_CSV, name)
    assert text.read_text(Path(name)) == GAMBLE_CSV


@pytest.mark.skipif(not Path("/dev/fd").is_dir(), reason="pipes have no path on this platform")
def test_read_text_reads_a_pipe():
    read_descriptor, write_descriptor = os.pipe()
    os.write(write_descriptor, GAMBLE_CSV.encode())
    os.close(write_descriptor)
    try:
        assert text.read_text(Path(f"/dev/fd/{read_descriptor}")) == GAMBLE_CSV
    finally:
        os.close(read_descriptor)


def test_load_rejects_file_above_the_size_limit(write, monkeypatch):
    monkeypatch.setattr(text, "MAX_BYTES", 10)
    with pytest.raises(jaxrisk.InputError, match="past the limit"):
        jaxrisk.load(write(GAMBLE_CSV), discount=0.9)


def test_load_requires_model_for_a_table_of_several_models(write):
    path = write(join_lines(HEADER + ",idoutcome", "1,1,2,1,5,3", "1,1,2,1,6,4"))
    assert jaxrisk.evaluate(jaxrisk.load(path, discount=1, model=4).problem).mean == 6
    with pytest.raises(jaxrisk.InputError, match="2 models, 3 to 4"):
        jaxrisk.load(path, discount=1)
    config = {"problem.name": str(path), "problem.discount": 1}
    assert build_grid(config).axes == {"problem.model": {"problem.model": ["3", "4"]}}
    assert not build_grid(config | {"problem.model": 4}).axes


def test_reward_noise_column_adds_its_variance(write):
    path = write(join_lines(HEADER + ",reward_noise", "1,1,2,1,5,3"))
    assert jaxrisk.evaluate(jaxrisk.load(path, discount=1).problem) == pytest.approx((5, 9))


def test_load_accepts_start_as_a_label_or_a_file(write):
    path = write(join_lines(HEADER, "10,1,0,1,5", "9,1,0,1,7"))
    start_path = write("State;Probability\n10;0,5\n9;0,5\n", "start.csv")
    for start, expected in [(None, (7, 0)), (10, (5, 0)), ("10.0", (5, 0)), (start_path, (6, 1))]:
        model = jaxrisk.load(path, discount=1, start=start)
        assert jaxrisk.evaluate(model.problem) == pytest.approx(expected)


@pytest.mark.parametrize("horizon", [None, 3])
def test_tabular_policy_round_trips_and_escapes_formula_labels(write, tmp_path, horizon):
    rows = ['=1+1,"a,b",-2,1,1', "=1+1,@x,'q,1,2", "-2,@x,'q,1,3", "'q,@x,=1+1,1,0"]
    model = jaxrisk.load(write(join_lines(HEADER, *rows)), discount=0.5, horizon=horizon)
    params = np.random.default_rng(0).normal(size=model.problem.action_mask.shape)
    policy = jaxrisk.probabilities_of(model.problem, params)
    jaxrisk.TabularPolicy.from_probabilities(model, policy).save(tmp_path / "policy.csv")
    saved = (tmp_path / "policy.csv").read_text()
    assert "'=1+1,'@x," in saved
    assert "'-2" not in saved
    np.testing.assert_allclose(
        read_policy_table(tmp_path / "policy.csv", model), policy, rtol=1e-15
    )


def test_policy_table_without_time_column_applies_at_every_time(write):
    model = jaxrisk.load(write(join_lines(HEADER, "1,1,1,1,1", "1,2,1,1,3")), horizon=4)
    policy = jaxrisk.load_policy(write("state,action,probability\n1,2,1\n", "policy.csv"), model)
    assert jaxrisk.evaluate(model.problem, policy.probabilities).mean == 12


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["choose,sure,0.5"], "state choose sum to 0.5"),
        (["choose,gambol,1"], "line 2: unknown action 'gambol'; did you mean 'gamble'"),
        (["choose,sure,0.5", "choose,sure,0.5"], "line 3: an earlier row has the same"),
        (["choose,sure,1", "end,gamble,1"], "line 3: state end has no action gamble"),
        (["end,sure,1"], "no row for state choose"),
    ],
)
def test_read_policy_table_rejects_invalid_rows(write, rows, message):
    with pytest.raises(jaxrisk.InputError, match=message):
        read_policy_table(
            write(join_lines("state,action,probability", *rows)), jaxrisk.load("gamble")
        )


def test_read_policy_table_ignores_case_unless_it_distinguishes_labels(write):
    model = jaxrisk.load(
        write(join_lines(HEADER, "Home,go,Home,1,1", "Home,GO,Home,1,3")), discount=0.5
    )
    policy = read_policy_table(write("state,action,probability\nHOME,GO,1\n", "policy.csv"), model)
    assert jaxrisk.evaluate(model.problem, policy).mean == 6
    with pytest.raises(jaxrisk.InputError, match="unknown action 'Go'"):
        read_policy_table(write("state,action,probability\nHome,Go,1\n", "policy.csv"), model)
