"""Tests that commands replace only the unedited files that they wrote, and do so atomically."""

import itertools
import shutil
from pathlib import Path

import pytest
from example_models import GAMBLE_CSV

import jaxrisk.solvers.frontier
import jaxrisk.solvers.solve
import jaxrisk.sweeps.job
from jaxrisk.core.errors import InputError
from jaxrisk.io.outputs import STATE_DIRECTORY, OutputSet


@pytest.fixture
def run_tiny_sweep(cli, tmp_path):
    """Return a function that runs a short sweep with `tmp_path` as its output directory."""

    def run_command(seed_count, *options):
        command = "run gamble --set transitions=1e3 --set gradient.rollout_length=16"
        return cli(*command.split(), "--set", f"seeds={seed_count}", "--out", tmp_path, *options)

    return run_command


def read_output_files(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file() and STATE_DIRECTORY not in path.parts
    }


@pytest.mark.parametrize(
    ("command", "name", "cause"),
    [
        ("solve {}/policy.csv --discount 0.9", "policy.csv", "is an input"),
        ("solve gamble --maximize cvar", "policy.csv", "is not recorded"),
        ("frontier gamble --points 3", "policies/02.csv", "is not recorded"),
        ("evaluate gamble", "distribution.csv", "is not recorded"),
        ("run gamble --report", "report.html", "is not recorded"),
        ("run gamble --report", "figures/learning-curves.png", "is not recorded"),
    ],
)
def test_command_rejects_user_file_before_computing(
    cli, tmp_path, monkeypatch, command, name, cause
):
    monkeypatch.setattr(jaxrisk.solvers.solve, "solve", None)
    monkeypatch.setattr(jaxrisk.solvers.frontier, "frontier", None)
    monkeypatch.setattr(jaxrisk.sweeps.job, "run_sweep", None)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(GAMBLE_CSV)
    outcome = cli(*(word.format(tmp_path) for word in command.split()), "--out", tmp_path)
    assert outcome.status == 2
    assert f"{tmp_path / name} {cause}" in outcome.err.replace("\n", "")
    assert read_output_files(tmp_path) == {name: GAMBLE_CSV.encode()}


def test_frontier_removes_only_recorded_stale_policies(cli, tmp_path):
    (tmp_path / "policies").mkdir()
    (tmp_path / "policies/05.csv").write_text("user data")
    for point_count in (4, 2):
        command = f"frontier gamble --tail 0.5 --points {point_count} --out"
        assert cli(*command.split(), tmp_path).status == 0
    assert sorted(path.stem for path in (tmp_path / "policies").iterdir()) == ["01", "02", "05"]


def test_solve_keeps_edited_policy(cli, tmp_path):
    assert [cli("solve", "gamble", "--out", tmp_path).status for _ in range(2)] == [0, 0]
    (tmp_path / "policy.csv").write_text("edited")
    assert "was edited" in cli("solve", "gamble", "--out", tmp_path).err
    assert read_output_files(tmp_path) == {"policy.csv": b"edited"}


def test_solve_keeps_earlier_policy_if_infeasible(cli, tmp_path):
    cli("solve", "gamble", "--out", tmp_path)
    files_before = read_output_files(tmp_path)
    for _ in range(2):
        outcome = cli("solve", "gamble", "--min-cvar", 3, "--out", tmp_path, "--json")
        assert outcome.status == 3
        assert Path(outcome.json["policy"]).name == "infeasible-policy.npz"
        assert read_output_files(tmp_path).items() > files_before.items()
    cli("solve", "gamble", "--out", tmp_path)
    assert read_output_files(tmp_path) == files_before


class SimulatedKill(BaseException):
    """Simulates the termination of the process."""


def test_output_set_never_mixes_versions_if_killed(tmp_path, monkeypatch):
    def save_files(directory, content, names):
        outputs = OutputSet(directory, "test", ["index", "a/1", "a/2", "a/3"])
        outputs.check_writable()
        with outputs.replace_files() as staging_directory:
            (staging_directory / "a").mkdir()
            for name in names:
                (staging_directory / name).write_bytes(content)

    old_files = dict.fromkeys(["index", "a/1", "a/2", "a/3"], b"old")
    new_files = dict.fromkeys(["index", "a/1", "a/2"], b"new")
    for allowed_calls in itertools.count():
        directory = tmp_path / str(allowed_calls)
        save_files(directory, b"old", old_files)
        calls = itertools.count()

        def inject_kill(function, calls=calls, allowed_calls=allowed_calls):
            def call_or_kill(*arguments, **options):
                if next(calls) >= allowed_calls:
                    raise SimulatedKill
                return function(*arguments, **options)

            return call_or_kill

        try:
            with monkeypatch.context() as patch:
                for name in ("replace", "rename", "unlink"):
                    patch.setattr(Path, name, inject_kill(getattr(Path, name)))
                patch.setattr(shutil, "rmtree", inject_kill(shutil.rmtree))
                save_files(directory, b"new", new_files)
            break
        except SimulatedKill:
            visible_files = read_output_files(directory)
        assert len(set(visible_files.values())) == 1
        assert "index" not in visible_files or visible_files in (old_files, new_files)
        OutputSet(directory, "test", list(old_files)).check_writable()
        assert read_output_files(directory) in (old_files, new_files)
    assert allowed_calls > 10
    assert read_output_files(directory) == new_files


def test_output_set_keeps_new_outputs_and_concurrently_created_file(tmp_path):
    outputs = OutputSet(tmp_path, "test", ["result"])
    outputs.check_writable()
    (tmp_path / "result").write_text("user data")
    with (
        pytest.raises(InputError, match="new outputs wait in"),
        outputs.replace_files() as staging_directory,
    ):
        (staging_directory / "result").write_text("computed")
    (tmp_path / "result").rename(tmp_path / "moved")
    outputs.check_writable()
    assert read_output_files(tmp_path) == {"moved": b"user data", "result": b"computed"}


def test_sweep_extends_unrecorded_results_but_keeps_edited_summary(run_tiny_sweep, tmp_path):
    run_tiny_sweep(1)
    shutil.rmtree(tmp_path / STATE_DIRECTORY)
    assert run_tiny_sweep(2).status == 0
    (tmp_path / "summary.csv").write_text("edited")
    assert run_tiny_sweep(2).status == 0
    assert "was edited" in run_tiny_sweep(3).err
    assert (tmp_path / "summary.csv").read_text() == "edited"


def test_sweep_extension_removes_outdated_report_unless_edited(run_tiny_sweep, tmp_path):
    assert run_tiny_sweep(1, "--report").status == 0
    (tmp_path / "figures/notes.txt").write_text("user data")
    files_before = read_output_files(tmp_path)
    assert run_tiny_sweep(1).status == 0
    assert read_output_files(tmp_path) == files_before

    (tmp_path / "report.html").write_text("edited")
    assert run_tiny_sweep(2).status == 0
    assert read_output_files(tmp_path).keys() == files_before.keys()
    assert (tmp_path / "report.html").read_text() == "edited"

    (tmp_path / "report.html").write_bytes(files_before["report.html"])
    assert run_tiny_sweep(3).status == 0
    remaining_names = {name for name in read_output_files(tmp_path) if not name.startswith(".")}
    assert remaining_names == {"results.nc", "summary.csv", "figures/notes.txt"}
