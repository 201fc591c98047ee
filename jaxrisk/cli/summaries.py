"""Converts models and results to the summary entries that several commands have in common."""

from collections.abc import Iterable, Mapping

from jaxrisk.cli.formatting import Summary
from jaxrisk.core.settings import list_settings
from jaxrisk.envs.log import TransitionLog
from jaxrisk.envs.model import Model
from jaxrisk.envs.protocol import describe_quantity
from jaxrisk.evaluation.costs import CostEstimates
from jaxrisk.evaluation.returns import IntervalEstimate, ReturnDistribution, StatisticsWithBounds
from jaxrisk.measures.registry import MOMENT_NAMES
from jaxrisk.solvers.solution import Solution


def summarize_model(model: Model) -> Summary:
    """Return the model's size, discount, horizon and initial state, or None where it has none."""
    problem = model.problem
    states, actions = model.labels
    has_fixed_start = model.is_known and problem.fixed_start
    return {
        "states": len(states) or None,
        "actions": len(actions) or None,
        "quantity": describe_quantity(problem),
        "discount": None if problem.average else problem.discount,
        "horizon": problem.horizon,
        "start": states[model.mdp.start_state[0]] if has_fixed_start else None,
    }


def summarize_assumptions(models: Iterable[Model], ignored_columns: Iterable[str]) -> Summary:
    """Return the inferred terminal states and the ignored columns, for the user to check."""
    terminal_states = (name for model in models for name in model.list_terminal_states())
    return {
        "terminal_states": list(dict.fromkeys(terminal_states)),
        "ignored_columns": list(dict.fromkeys(ignored_columns)),
    }


def summarize_log(log: TransitionLog) -> Summary:
    """Return the entries that describe a model, and what `log` has observed too little of."""
    return {
        **summarize_model(log.template),
        **summarize_assumptions([log.template], log.ignored_columns),
        "log_rows": len(log.rows.pair),
        "thin_pairs": [
            dict(zip(("state", "action", "rows"), pair, strict=True))
            for pair in log.list_thin_pairs()
        ],
        "unobserved_states": log.list_unobserved_states(),
    }


def summarize_statistics(
    statistics: StatisticsWithBounds,
    measures: Mapping[str, IntervalEstimate],
    returns: ReturnDistribution | None,
    costs: CostEstimates,
    cost_episodes: int,
) -> Summary:
    """Return a policy's moments and measures, their intervals, and how they were evaluated.

    Args:
      statistics: The source of the mean and the variance.
      measures: The estimates of other measures, by name.
      returns: The distribution that `measures` were computed from, if any.
      costs: The estimates of the problem's costs.
      cost_episodes: The number of episodes that were sampled for them.
    """
    estimates = dict(measures) | {name: statistics.get_interval(name) for name in MOMENT_NAMES}
    episode_count = statistics.episodes or (returns.episodes if returns else 0) or cost_episodes
    are_points = all(
        low == high for group in (estimates, *costs.values()) for _, low, high in group.values()
    )
    return {
        **_summarize_estimates(estimates),
        "std": estimates["variance"].value ** 0.5,
        "costs": {name: _summarize_estimates(group) for name, group in costs.items()},
        "exact": not episode_count and are_points,
        "episodes": episode_count,
        # The intervals are bounds computed from the model, not confidence intervals.
        "bounded": not episode_count,
    }


def summarize_solution(solution: Solution) -> Summary:
    """Return a solution's statistics, its objective's settings, and whether it is feasible."""
    objective = solution.risk
    objective_values = objective.report(solution.statistics.value)
    # An unused setting is None, and `scale` only tunes the search.
    settings = {
        setting.name: setting.value
        for setting in list_settings(objective)
        if setting.value is not None and setting.name != "scale"
    }
    return {
        **summarize_statistics(
            solution.statistics,
            solution.measures,
            solution.returns,
            solution.costs,
            solution.cost_episodes,
        ),
        **{name: value.item() for name, value in objective_values.items()},
        **settings,
        "objective": objective.name,
        "feasible": solution.feasible,
        "optimal": solution.optimal,
        "mean_gap": solution.mean_gap,
        "upper_bound": solution.upper_bound,
        "gap": solution.gap,
        "proved_infeasible": solution.proved_infeasible,
        "multipliers": solution.multipliers,
    }


def summarize_search(solution: Solution, elapsed_seconds: float) -> Summary:
    """Return the risk-neutral baseline, and the cost of the search that produced `solution`."""
    return {
        "neutral_mean": solution.neutral_mean,
        "neutral_variance": solution.neutral_variance,
        "algorithm": solution.stats.algorithm,
        "runs": solution.stats.runs,
        "diverged": solution.stats.diverged,
        "transitions": solution.stats.transitions,
        "backend": solution.stats.backend,
        "seconds": elapsed_seconds,
    }


def _summarize_estimates(estimates: Mapping[str, IntervalEstimate]) -> Summary:
    values = {name: estimate.value for name, estimate in estimates.items()}
    return values | {f"{name}_interval": (low, high) for name, (_, low, high) in estimates.items()}
