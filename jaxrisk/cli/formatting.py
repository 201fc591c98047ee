"""Formats the entries of a summary that several commands print."""

from typing import Any, TypeAlias

from jaxrisk.core.cost_names import COST_PREFIX, DEFAULT_COST
from jaxrisk.measures.registry import MEASURES, MOMENT_NAMES, list_tail_measures

Summary: TypeAlias = dict[str, Any]
"""A command's result as plain data. `--json` prints it unchanged, so its keys are public."""

MAX_LISTED_NAMES = 12
LABEL_WIDTH = 14
DEFAULT_DIGITS = 4
STATISTIC_DIGITS = 7
"""The significant digits of the statistics and bounds of a single policy."""


def format_number(value: object, digits: int = DEFAULT_DIGITS) -> str:
    """Format a float to `digits` significant digits, None or NaN as "-", and others with `str`."""
    if value is None or value != value:
        return "-"
    return f"{value:.{digits}g}" if isinstance(value, float) else str(value)


def format_row(label: str, text: str) -> str:
    """Return one line of a two-column listing."""
    return f"{label:<{LABEL_WIDTH - 1}} {text}"


def format_estimate(summary: Summary, name: str, digits: int) -> str:
    """Format the statistic `name`, with its interval unless both ends round to one number."""
    value = format_number(summary[name], digits)
    low, high = (format_number(end, digits) for end in summary[f"{name}_interval"])
    return value if low == high else f"{value} ({low} to {high})"


def format_statistics(summary: Summary, digits: int) -> list[str]:
    """Return a line for the standard deviation and for every measure and cost in `summary`."""
    lines = [format_row(name, format_estimate(summary, name, digits)) for name in MOMENT_NAMES]
    lines.append(format_row("std", format_number(summary["std"], digits)))
    # "var" is the value at risk, not the variance. It is a quantile, not a registered measure.
    setting_names = {"var": ["tail"]}
    for name in list_tail_measures():
        setting_names[name] = [field.name for field in MEASURES[name].list_fields()]
    for name, settings in setting_names.items():
        if name in summary:
            suffix = "".join(f" at {setting} {summary[setting]:.10g}" for setting in settings)
            lines.append(format_row(name, format_estimate(summary, name, digits) + suffix))
    for name, cost in summary.get("costs", {}).items():
        text = f"mean {format_estimate(cost, 'mean', digits)}"
        if "cvar" in cost:
            text += f"; cvar {format_estimate(cost, 'cvar', digits)} at tail {summary['tail']:.10g}"
        lines.append(format_row(name if name == DEFAULT_COST else COST_PREFIX + name, text))
    return lines


def format_evaluation_method(summary: Summary) -> str:
    """Return a sentence on whether the statistics are sampled, exact or bounded."""
    if "log_rows" in summary:
        return (
            f"The ranges are 95% intervals from {summary['episodes']:,} of the log's "
            f"{summary['log_rows']:,} rows. They cannot allow for a failure that is far worse "
            "than any row."
        )
    if summary["episodes"]:
        return (
            "The ranges are 95% confidence intervals from "
            f"{summary['episodes']:,} independent evaluation episodes."
        )
    if summary["exact"]:
        return "The statistics are exact."
    return "The statistics are computed from the model, and the ranges bound their error."


def format_search(summary: Summary) -> list[str]:
    """Return a line on the cost of the search, or no lines if no run was trained."""
    if not summary["runs"]:
        return []
    transitions = f"{summary['transitions']:,} transitions in " if summary["transitions"] else ""
    return [
        f"{summary['runs']:,} runs of {summary['algorithm']}, {summary['diverged']:,} diverged; "
        f"{transitions}{summary['seconds']:.1f} s."
    ]


def format_model(summary: Summary) -> str:
    """Return a line with the model's size, discount, horizon and initial state."""
    if summary["states"]:
        size = f"{summary['states']:,} states, {summary['actions']:,} actions"
        start = "a distribution" if summary["start"] is None else f"state {summary['start']}"
    else:
        size = "a simulator"
        start = "its reset"
    if summary["discount"] is None:
        return f"{size}, from {start}; mean and variance are of the {summary['quantity']}"
    horizon = f", horizon {summary['horizon']:,}" if summary["horizon"] else ""
    return f"{size}, discount {summary['discount']:.10g}{horizon}, from {start}"


def format_assumptions(summary: Summary) -> list[str]:
    """Return lines on the terminal states, the ignored columns and the gaps of a log, if any."""
    names_by_title = {
        "Terminal states": summary["terminal_states"],
        "Ignored columns": summary["ignored_columns"],
        "Thinly observed pairs, with their rows": [
            "{state} / {action} ({rows})".format_map(pair) for pair in summary.get("thin_pairs", [])
        ],
        "States without rows, not terminal unless you --set terminal=LABEL": summary.get(
            "unobserved_states", []
        ),
    }
    return [f"{title}: {_format_names(names)}" for title, names in names_by_title.items() if names]


def format_output_path(path: str | None) -> str:
    """Return a sentence that names the saved output. `path` is None if nothing was saved."""
    return "Nothing was saved; add --out DIR to keep it." if path is None else f"Saved {path}"


def _format_names(names: list[str]) -> str:
    listed_names = [name if name.isprintable() else repr(name) for name in names[:MAX_LISTED_NAMES]]
    text = ", ".join(listed_names)
    omitted_count = len(names) - len(listed_names)
    return f"{text} and {omitted_count:,} more" if omitted_count else text
