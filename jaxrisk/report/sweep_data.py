"""The data that a sweep's report shows."""

import json
import string
from typing import Any, NamedTuple

import pandas as pd
import xarray as xr

from jaxrisk.measures import MEASURES, Measure
from jaxrisk.report.layout import format_label
from jaxrisk.report.style import get_series_color
from jaxrisk.sweeps.examples import MAX_EXAMPLES
from jaxrisk.sweeps.summary import build_summary, list_swept_settings, select_top_cells

MAX_LEGEND_SETTINGS = 4


class Highlight(NamedTuple):
    """How the report identifies one of the top-ranked configurations.

    Attributes:
      letter: Its identifier in tables and legends.
      color: The color of its series in plots.
      legend_label: The letter, followed by the values of the swept settings.
    """

    letter: str
    color: str
    legend_label: str


class SweepData(NamedTuple):
    """A sweep's results, with the configurations that plots show individually.

    A configuration, or cell of the grid, is one combination of the swept settings' values.

    Attributes:
      results: The contents of results.nc.
      table: The rows of summary.csv, indexed by the flat cell index.
      highlights: The top-ranked configurations in rank order, by flat cell index.
    """

    results: xr.Dataset
    table: pd.DataFrame
    highlights: dict[int, Highlight]

    @classmethod
    def from_results(cls, results: xr.Dataset) -> "SweepData":
        """Rank the configurations in `results`, and highlight the best ones."""
        table = build_summary(results)
        swept_names = list_swept_settings(results)
        highlights = {}
        for index, cell in enumerate(select_top_cells(table, MAX_EXAMPLES).index):
            letter = string.ascii_uppercase[index]
            settings = ", ".join(
                f"{_shorten_setting_name(name, swept_names)} {format_label(table.loc[cell, name])}"
                for name in swept_names[:MAX_LEGEND_SETTINGS]
            )
            highlights[cell] = Highlight(letter, get_series_color(index), f"{letter}: {settings}")
        return cls(results, table, highlights)

    @property
    def legend_labels(self) -> list[str]:
        """The legend label of every highlighted configuration."""
        return [highlight.legend_label for highlight in self.highlights.values()]

    @property
    def cost_bound_keys(self) -> dict[str, str]:
        """The setting that bounds every cost variable of the results, by the variable's name."""
        variables = self.results.items()
        return {
            str(name): values.attrs["bound_key"]
            for name, values in variables
            if "bound_key" in values.attrs
        }

    def list_setting_values(self, name: str) -> list[Any]:
        """Return the distinct values that the setting `name` has in the sweep."""
        if name in self.table:
            return self.table[name].unique().tolist()
        groups = json.loads(self.results.attrs["structures"])
        return list({settings[name] for settings in groups if name in settings})

    @property
    def is_minimized(self) -> bool:
        """Whether lower values of the objective are better, so that rankings use its negation."""
        name = self.results.attrs["objective"]
        # A user-defined measure may not be registered in this process, but its sign is stored.
        attributes = self.results[name].attrs if name in self.results else {}
        return attributes.get("sign", MEASURES.get(name, Measure).sign) < 0

    @property
    def score_label(self) -> str:
        """The axis label of the interquartile mean (IQM) that ranks the configurations."""
        name = self.results.attrs["objective"]
        return f"IQM of the negated {name}" if self.is_minimized else f"IQM of the {name}"


def _shorten_setting_name(name: str, all_names: list[str]) -> str:
    """Return `name` without its leading section, unless that is ambiguous among `all_names`."""
    short_name = name.partition(".")[2]
    short_names = [other.partition(".")[2] for other in all_names]
    return short_name if short_name and short_names.count(short_name) == 1 else name
