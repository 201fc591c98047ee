import re
import shlex
import sys
import types
from pathlib import Path

import pytest

from jaxrisk.algorithms.registry import ALGORITHMS
from jaxrisk.io.config import read_config
from jaxrisk.sweeps.config import build_grid

pytestmark = pytest.mark.trains

ROOT = Path(__file__).parents[1]
PAGES = [
    str(path.relative_to(ROOT)) for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))
]
SLOW_CONFIGS = ("traffic", "portfolio", "scan.toml")
"""Sweeps that take minutes, and are therefore checked only with --dry-run."""


def list_code_blocks(page):
    """Return each fenced block's language, the file name to save it under, and its text."""
    return re.findall(
        r'```(\w+)(?: title="(.+?)")?\n(.*?)```', (ROOT / page).read_text("utf-8"), re.DOTALL
    )


def list_anchors(path):
    """Return the anchors that GitHub generates for the headings of a page."""
    headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [page for page in PAGES if list_code_blocks(page)])
def test_page_examples_run(page, cli, write, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    module = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)
    example_count = 0
    for language, file_name, text in list_code_blocks(page):
        if file_name:
            write(text, file_name)
        elif language == "python":
            exec(text, vars(module))
            example_count += 1
        elif language == "sh":
            for line in re.findall(r"^(?:.venv/bin/)?jaxrisk (.*)", text, re.MULTILINE):
                arguments = shlex.split(line, comments=True)
                if arguments[1] in SLOW_CONFIGS:
                    arguments.append("--dry-run")
                status, _, error = cli(*arguments)
                assert status == 0, (line, error)
                example_count += 1
    sys.modules.pop("shop", None)
    assert example_count


def test_links_point_to_existing_pages_and_headings():
    broken_links = []
    for page in [*PAGES, "CHANGELOG.md"]:
        path = ROOT / page
        for target, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", path.read_text("utf-8")):
            target_path = path.parent / target if target else path
            if not target_path.exists() or (anchor and anchor not in list_anchors(target_path)):
                broken_links.append(f"{page}: {target}#{anchor}")
    assert not broken_links


def test_extension_examples_are_shorter_than_40_lines():
    blocks = [text for _, _, text in list_code_blocks("docs/tutorials/extending.md")]
    line_counts = [text.count("\n") for text in blocks if "\nclass " in text]
    assert len(line_counts) == 2
    assert max(line_counts) < 40


def test_example_configs_have_documented_grid_shapes(write):
    blocks = list_code_blocks("docs/sweeps.md")
    configs = [text for language, _, text in blocks if language == "toml"]
    shapes = [build_grid(read_config(str(write(text, "example.toml")))).shape for text in configs]
    assert shapes == [(3, 2, 3, 3), (2, 32)]


def test_algorithms_page_has_section_for_every_algorithm():
    headings = re.findall(r"^## .*", (ROOT / "docs/algorithms.md").read_text("utf-8"), re.MULTILINE)
    assert set(re.findall(r"`(.+?)`", "".join(headings))) == set(ALGORITHMS)
