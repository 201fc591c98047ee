"""Writes the report of one solution: its verdict, its return distribution and its policy."""

import contextlib
import functools
import io
from collections.abc import Callable, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from jaxrisk.core.errors import InputError
from jaxrisk.envs.log import TransitionLog
from jaxrisk.envs.model import Model
from jaxrisk.envs.posterior import ModelPosterior
from jaxrisk.evaluation.distribution import distribution
from jaxrisk.policies.function import FunctionPolicy
from jaxrisk.report.distribution import plot_distributions
from jaxrisk.report.html import EmbeddedPlot, write_page
from jaxrisk.report.policy_plots import plot_policy
from jaxrisk.report.style import create_figure
from jaxrisk.solvers.solution import Solution


def write_solution_page(
    path: Path,
    source: Model | TransitionLog,
    solution: Solution,
    feature_names: Sequence[str],
    *,
    title: str,
    verdict: Sequence[str],
    details: Sequence[str],
) -> None:
    """Write the page to `path`, with the lines of text `verdict` and `details`.

    Args:
      feature_names: The inputs of a network to plot its actions over. By default, those that
        affect them most.
    """
    model = ModelPosterior(source).estimate if isinstance(source, TransitionLog) else source
    plots = []
    if not model.problem.average:
        draw = functools.partial(_plot_returns, model=model, solution=solution)
        plots.append(_embed_plot("Return distribution", draw))
    if not isinstance(solution.policy, FunctionPolicy):
        draw = functools.partial(
            plot_policy, model=model, policy=solution.policy, names=feature_names
        )
        plots.append(_embed_plot("Policy", draw))
    text = {"title": title, "verdict": verdict, "details": details}
    write_page(path, "solution.html", is_feasible=solution.feasible, plots=plots, **text)


def _embed_plot(title: str, draw: Callable[[Figure], str]) -> EmbeddedPlot:
    png = io.BytesIO()
    with create_figure() as figure:
        caption = draw(figure)
        figure.savefig(png, format="png")
    return EmbeddedPlot.from_png(title, caption, figure, png.getvalue())


def _plot_returns(figure: Figure, model: Model, solution: Solution) -> str:
    distributions = {"this policy": solution.returns or distribution(model, solution.policy)}
    if solution.neutral_policy is not None:
        with contextlib.suppress(InputError):  # Its return may have no finite variance.
            distributions["risk-neutral policy"] = distribution(model, solution.neutral_policy)
    plot_distributions(figure, distributions, markers={})
    return "The right panel has a log scale, which shows how likely the lowest returns are."
