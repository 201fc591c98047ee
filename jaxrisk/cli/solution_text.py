"""Describes a solution in lines of text, for the terminal and for its report."""

import math
from typing import TYPE_CHECKING

from jaxrisk.cli.formatting import (
    STATISTIC_DIGITS,
    Summary,
    format_assumptions,
    format_evaluation_method,
    format_model,
    format_number,
    format_row,
    format_search,
    format_statistics,
)
from jaxrisk.measures import Variance
from jaxrisk.measures.registry import MEASURES

if TYPE_CHECKING:
    from jaxrisk.solvers.solution import Solution


def format_solution(summary: Summary, solution: "Solution", verdict: list[str]) -> list[str]:
    """Return the model, the statistics, the constraints, `verdict`, and how they were found."""
    from jaxrisk.objectives.parse import MOMENT_OBJECTIVES

    lines = [
        format_model(summary),
        *format_assumptions(summary),
        *format_statistics(summary, STATISTIC_DIGITS),
    ]
    for name in MOMENT_OBJECTIVES:
        if name in summary and name not in MEASURES:
            lines.append(format_row(name, format_number(summary[name], STATISTIC_DIGITS)))
    lines += [format_row("constraint", constraint) for constraint in _format_constraints(solution)]
    lines += [format_row("mean_gap", _format_mean_gap(summary)), *verdict]
    if summary.get("on_floor"):
        lines.append("The variance is at its floor, which determines this ratio; see --risk-free.")
    return [*lines, format_evaluation_method(summary), *format_search(summary)]


def _format_constraints(solution: "Solution") -> list[str]:
    """Return an inequality for every finite bound, with its multiplier if that is known."""
    objective = solution.risk
    labels = [*(measure.name for measure in objective.measures[1:]), *objective.cost_labels]
    lines = []
    for label, key, constraint in zip(
        labels, objective.bound_keys, objective.constraints, strict=True
    ):
        if constraint.is_active:
            relation = ">=" if constraint.sign > 0 else "<="
            line = f"{label} {relation} {format_number(constraint.bound, STATISTIC_DIGITS)}"
            if not math.isnan(multiplier := solution.multipliers[key]):
                line += f"; multiplier {format_number(multiplier)}"
            lines.append(line)
    return lines


def _format_mean_gap(summary: Summary) -> str:
    mean_gap = format_number(summary["mean_gap"])
    mean = format_number(summary["neutral_mean"], STATISTIC_DIGITS)
    variance = format_number(summary["neutral_variance"], STATISTIC_DIGITS)
    return f"{mean_gap} relative to the risk-neutral policy (mean {mean}, variance {variance})"


def format_verdict(summary: Summary, solution: "Solution") -> list[str]:
    """Return lines on whether the policy is feasible, and on how far it can be from the optimum."""
    from jaxrisk.policies.tabular import TabularPolicy

    if solution.proved_infeasible:
        return [
            "The constraints are proved infeasible; this policy has the smallest violation found."
        ]
    if not solution.feasible and "log_rows" in summary:
        return ["No policy was shown to be feasible. With more rows, one may be."]
    if not solution.feasible:
        return [
            "No policy was shown to be feasible; this one has the smallest violation found. "
            "A feasible one may still exist."
        ]
    objective = solution.risk
    subject = "This policy is feasible, and is" if objective.is_constrained else "This policy is"
    if solution.optimal:
        return [f"{subject} optimal, as a checked upper bound proves."]
    if solution.gap is None or math.isinf(solution.gap):
        return [f"{subject} the best found."]
    measure = objective.measure
    assert solution.upper_bound is not None
    bound = format_number(0.0 + measure.sign * solution.upper_bound, STATISTIC_DIGITS)
    gap = format_number(solution.gap)
    lines = [
        format_row("upper_bound" if measure.sign > 0 else "lower bound", f"{bound}; gap {gap}"),
        f"{subject} the best found. No feasible policy has a {measure.name} better by over {gap}.",
    ]
    has_return = summary["discount"] is not None
    if not objective.augments_state and objective.is_constrained and has_return:
        lines.append(f"The bound covers --policy-class history, which gains at most {gap}.")
    elif solution.risk.find_measure(Variance) and not isinstance(solution.policy, TabularPolicy):
        lines.append("This policy may discard reward when it is ahead, which lowers the variance.")
    return lines
