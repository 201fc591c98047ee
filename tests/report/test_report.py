"""Tests of the HTML report, and of the stored results that it reads."""

import html.parser
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import jaxrisk
from jaxrisk.sweeps.stored import FORMAT_VERSION, open_results

DATA_DIRECTORY = Path(__file__).parents[1] / "data"


class ParsedPage(html.parser.HTMLParser):
    """The tag names, the referenced URLs and the text of an HTML file."""

    def __init__(self, path):
        super().__init__()
        self.tag_names = []
        self.urls = []
        self.text = ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tag_names.append(tag)
        self.urls += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_report_is_self_contained_and_escapes_labels(cli, write, tmp_path):
    # The labels resemble HTML, Matplotlib's math text and a spreadsheet formula.
    rows = [
        "state,action,next_state,probability,reward",
        "<script>,$x^$,=1+1,1,1",
        "<script>,é漢,=1+1,1,2",
        "=1+1,$x^$,end,1,0",
    ]
    write("\n".join(rows))
    config = """
        seeds = 3
        transitions = 2200
        problem = { name = "table.csv", discount = 1, start = ["<script>", "=1+1"] }
        gradient = { rollout_length = 32, size = { log = [0.5, 2], count = 3 } }
        sobol = { samples = 2, actor.step.scale = { linear = [0.1, 0.5] } }
    """
    assert cli("run", write(config, "sweep.toml"), "--out", tmp_path).status == 0
    assert cli("report", tmp_path).status == 0

    page = ParsedPage(tmp_path / "report.html")
    assert "problem.start = <script>" in page.text
    assert "script" not in page.tag_names
    assert [url.partition(";")[0] for url in page.urls] == ["data:image/png"] * 6
    assert len(list((tmp_path / "figures").glob("*.pdf"))) == 6

    table = pd.read_csv(tmp_path / "summary.csv")
    assert table["problem.start"].unique().tolist() == ["<script>", "'=1+1"]
    assert table["gradient.size"].unique().tolist() == [0.5, 1, 2]
    assert table["rank"].value_counts().tolist() == [2] * 6


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_open_results_preserves_meaning_of_every_format_version(cli, tmp_path, version):
    path = shutil.copy(DATA_DIRECTORY / f"results-format-{version}.nc", tmp_path / "results.nc")
    raw_results = xr.load_dataset(path)
    assert raw_results.attrs["format_version"] == version
    with open_results(tmp_path) as results:
        xr.testing.assert_equal(results[list(raw_results)], raw_results)
        assert (results["feasible"] == (results["variance"] <= results["max_variance"])).all()
        assert (results["objective"] == raw_results["mean"]).all()

    problem = jaxrisk.load("gamble").problem
    moments = jaxrisk.evaluate(problem, jaxrisk.probabilities_of(problem, raw_results["policy"]))
    np.testing.assert_allclose(moments, [raw_results["mean"], raw_results["variance"]])
    if version == 1:
        assert cli("report", tmp_path).status == 0
        assert "Learning curves" in ParsedPage(tmp_path / "report.html").text
