"""Saves an efficient frontier as a table, a plot and one policy per point."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from jaxrisk.core.csv_writer import write_csv
from jaxrisk.measures import Variance
from jaxrisk.measures.registry import MOMENT_NAMES
from jaxrisk.report.style import create_figure, list_plot_files, save_figure
from jaxrisk.solvers.solution import Solution

POLICY_DIRECTORY = "policies"


def list_file_names(point_count: int) -> list[str]:
    """Return every file that a frontier of up to `point_count` points may write."""
    policy_names = [
        _get_policy_path(number, suffix).as_posix()
        for number in range(1, point_count + 1)
        for suffix in (".csv", ".npz")
    ]
    return ["frontier.csv", *list_plot_files("frontier"), *policy_names]


def save_frontier(
    solutions: Sequence[Solution], risk_name: str, quantity: str, directory: Path
) -> list[Path]:
    """Write the files of a frontier, and return the policies' paths relative to `directory`.

    Args:
      solutions: The points, in order of increasing risk.
      risk_name: The name of the constrained measure.
      quantity: The name of the random variable, such as "return", for the axis labels.
      directory: An empty directory.
    """
    (directory / POLICY_DIRECTORY).mkdir()
    policy_paths = []
    for number, solution in enumerate(solutions, start=1):
        policy_path = _get_policy_path(number, solution.policy.suffix)
        solution.policy.save(directory / policy_path)
        policy_paths.append(policy_path)
    _write_table(directory / "frontier.csv", solutions, risk_name, policy_paths)
    with create_figure() as figure:
        _plot_frontier(figure, solutions, risk_name, quantity)
        save_figure(figure, directory, "frontier")
    return policy_paths


def _get_policy_path(point_number: int, suffix: str) -> Path:
    return Path(POLICY_DIRECTORY, f"{point_number:02}{suffix}")


def _write_table(
    path: Path, solutions: Sequence[Solution], risk_name: str, policy_paths: Sequence[Path]
) -> None:
    rows = []
    for index, solution in enumerate(solutions):
        estimates = {name: solution.get_estimate(name) for name in (*MOMENT_NAMES, risk_name)}
        row: dict[str, float | str] = {
            "point": index + 1,
            "mean": solution.mean,
            "std": solution.variance**0.5,
            "variance": solution.variance,
        }
        row[risk_name] = estimates[risk_name].value
        constraint = solution.risk.get_constraint(risk_name)
        row[constraint.bound_key] = constraint.bound
        row["mean_gap"] = solution.mean_gap
        for name, estimate in estimates.items():
            row[f"{name}_low"] = estimate.low
            row[f"{name}_high"] = estimate.high
        row["multiplier"] = solution.multipliers.get(constraint.bound_key, 0.0)
        if solution.upper_bound is not None:
            row["upper_bound"] = solution.upper_bound
        row["policy"] = policy_paths[index].as_posix()
        rows.append(row)
    write_csv(path, list(rows[0]), [list(row.values()) for row in rows])


def _plot_frontier(
    figure: Figure, solutions: Sequence[Solution], risk_name: str, quantity: str
) -> None:
    """Draw the mean against the risk, with the intervals of both as error bars."""
    constraint = solutions[0].risk.get_constraint(risk_name)
    mean_estimates = np.array([solution.get_estimate("mean") for solution in solutions])
    risk_estimates = np.array([solution.get_estimate(risk_name) for solution in solutions])
    risk_label = type(constraint.measure).__name__
    if isinstance(constraint.measure, Variance):
        # The solver spaces these points evenly in the standard deviation.
        risk_estimates = np.sqrt(risk_estimates)
        risk_label = "Standard deviation"
    mean, mean_low, mean_high = mean_estimates.T
    risk, risk_low, risk_high = risk_estimates.T

    axes = figure.subplots()
    # The line is a step function, since a policy between two points need not exist.
    axes.step(risk, mean, where="post", color="C0", linewidth=0.8, alpha=0.4)
    axes.plot(risk, mean, "o", color="C0", markersize=4, label="best feasible policy found")
    axes.vlines(risk, mean_low, mean_high)
    axes.hlines(mean, risk_low, risk_high)
    neutral_mean = solutions[0].neutral_mean
    axes.axhline(neutral_mean, color="C3", linestyle="--", linewidth=0.9, label="risk-neutral mean")
    bounds = [solution.upper_bound for solution in solutions]
    if None not in bounds:
        axes.plot(risk, np.array(bounds), "_", color="0.2", markersize=9, label="upper bound")
    signal = quantity if constraint.signal is None else f"cost '{constraint.signal}'"
    axes.set(xlabel=f"{risk_label} of the {signal}", ylabel=f"Mean of the {quantity}")
    axes.legend(loc="lower right" if constraint.sign < 0 else "lower left")
