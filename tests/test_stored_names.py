"""Names that release 0.1.0 wrote into files and configs. Its own code produced the fixture."""

import json
from pathlib import Path

import pytest

import jaxrisk
from jaxrisk.algorithms.registry import make_algorithm
from jaxrisk.core.settings import list_settings
from jaxrisk.sweeps.config import build_grid
from jaxrisk.sweeps.fingerprint import hash_experiment

RELEASE = json.loads((Path(__file__).parent / "data/names-0.1.0.json").read_text("utf-8"))


@pytest.mark.parametrize(("kind", "source"), [("table", "gamble"), ("simulator", "portfolio")])
def test_presets_keep_released_config_keys(kind, source):
    problem = jaxrisk.load(source).problem
    for name, expected_keys in RELEASE["settings"][kind].items():
        keys = {setting.name for setting in list_settings(make_algorithm(name).on(problem))}
        assert keys >= set(expected_keys.split()), name


def test_released_sweeps_are_not_extended_with_other_defaults():
    for experiment in RELEASE["experiments"]:
        assert hash_experiment(build_grid(experiment["config"])) != experiment["hash"], experiment
