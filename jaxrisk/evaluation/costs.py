"""The means and the CVaRs of a policy's costs."""

import math
from collections.abc import Mapping
from typing import TypeAlias

from jaxrisk.core.devices import prefer_host
from jaxrisk.core.errors import InputError
from jaxrisk.envs.log import TransitionLog, get_structure
from jaxrisk.envs.model import Model
from jaxrisk.envs.protocol import Problem, check_has_return, get_cost_names
from jaxrisk.evaluation.distribution import build_evaluation
from jaxrisk.evaluation.evaluate import PolicyEvaluation, UserPolicy
from jaxrisk.evaluation.returns import IntervalEstimate
from jaxrisk.measures import CVaR, Mean
from jaxrisk.objectives import Objective

CostEstimates: TypeAlias = dict[str, dict[str, IntervalEstimate]]
"""By the name of a cost, its "mean" and, if a tail was given, its "cvar"."""


@prefer_host()
def evaluate_costs(
    model: Model | Problem | TransitionLog,
    policy: UserPolicy = None,
    *,
    tail: float | None = None,
    seed: int = 0,
) -> CostEstimates:
    """Estimate a policy's costs, each of which is summed and discounted like the reward.

    Args:
      model: A model, a problem or a log.
      policy: A policy as `distribution` takes it. By default, the uniform policy.
      tail: If given, the CVaR is also estimated: the mean of this fraction of highest costs.
      seed: The seed of the Monte Carlo sample, if there is one.

    Returns:
      For every cost by name, a dict with the key "mean" and, with a `tail`, "cvar". The bounds are
      guaranteed if the model is known and the policy ignores the accumulated return. Otherwise they
      are 95% confidence intervals. A cost whose sum does not converge has the value NaN.

    Raises:
      InputError: If `policy` does not fit `model`, or `tail` is out of range.
    """
    if tail is not None:
        tail = CVaR(tail).validate().tail
        check_has_return(get_structure(model).problem)
    return estimate_costs(build_evaluation(model, policy, seed), tail)[0]


def estimate_costs(evaluation: PolicyEvaluation, tail: float | None) -> tuple[CostEstimates, int]:
    """Return the result of `evaluate_costs`, and the number of episodes that it sampled."""
    estimates: CostEstimates = {}
    episode_count = 0
    for name in get_cost_names(evaluation.model.problem):
        objectives: Mapping[str, Objective] = {"mean": Objective(Mean())}
        if tail is not None:
            objectives = {**objectives, "cvar": Objective(CVaR(tail))}
        estimates[name] = {}
        for label, objective in objectives.items():
            try:
                statistics = evaluation.estimate_signal(name, objective)
            except InputError:
                estimates[name][label] = IntervalEstimate(math.nan, -math.inf, math.inf)
                continue
            # The signal is the negated cost. Subtracting from 0 avoids the value -0.0.
            value, high, low = (0 - float(objective.compute_value(end)) for end in statistics[:3])
            estimates[name][label] = IntervalEstimate(value, low, high)
            episode_count = max(episode_count, statistics.episodes)
    return estimates, episode_count
