"""Prepares a known tabular model for a search: reduces it, and finds its risk-neutral optimum."""

import enum
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxrisk.envs.model import Model
from jaxrisk.evaluation.evaluate import PolicyEvaluation
from jaxrisk.objectives import Objective
from jaxrisk.planning.arguments import build_uniform_policy
from jaxrisk.planning.optimum import compute_risk_neutral_optimum
from jaxrisk.policies.adaptive import AdaptivePolicy
from jaxrisk.policies.tabular import TabularPolicy
from jaxrisk.solvers.action_filter import ACTION_MASKING_REWARD, ActionFilter
from jaxrisk.solvers.reduction import Reduction
from jaxrisk.solvers.selection import Candidate


class Restriction(enum.Enum):
    """The set of actions that a model-based search considers."""

    DEFAULT = enum.auto()
    """Excludes avoidable penalties, and exits that the optimum never takes (see `ActionFilter`)."""
    ABSORBING = enum.auto()
    """Also excludes the exits of all states where a policy can stay forever."""
    PENALIZED = enum.auto()
    """Includes the actions with penalties, unless a penalty reaches `ACTION_MASKING_REWARD`."""


class Preparation(NamedTuple):
    """The result of `prepare_table`.

    Attributes:
      model: The model to search, which may be a reduced one.
      optimum: The risk-neutral optimum of `model` with its moments, or None if it is unknown.
      max_mean: An upper bound on the mean of every policy of the original model.
      is_unbounded: Whether some policy has an infinite mean.
      alternatives: The restrictions whose actions differ from those of `Restriction.DEFAULT`.
      lift: Converts a policy of `model` to one of the original model. None if they are the same.
    """

    model: Model
    optimum: Candidate | None = None
    max_mean: float = math.inf
    is_unbounded: bool = False
    alternatives: tuple[Restriction, ...] = ()
    lift: Callable[[TabularPolicy | AdaptivePolicy], TabularPolicy | AdaptivePolicy] | None = None


def prepare_table(
    model: Model, objective: Objective, restriction: Restriction | None
) -> Preparation:
    """Find the risk-neutral optimum, and reduce the model by `restriction` unless it is None."""
    optimum = compute_risk_neutral_optimum(model.problem)
    preparation = Preparation(model, is_unbounded=optimum is None)
    if optimum is not None:
        preparation = preparation._replace(max_mean=optimum.upper_bound)
    probabilities = None if optimum is None else optimum.probabilities
    if restriction is not None:
        masks = _build_row_masks(ActionFilter(model, probabilities), objective)
        alternatives = tuple(
            alternative
            for alternative, mask in masks.items()
            if not np.array_equal(mask, masks[Restriction.DEFAULT])
        )
        preparation = preparation._replace(alternatives=alternatives)
        reduction = Reduction(model, masks[restriction])
        if not reduction.is_identity:
            if probabilities is None:
                fallback = build_uniform_policy(model.problem)
            else:
                fallback = probabilities
                probabilities = _restrict_optimum(reduction, probabilities)
            lift = functools.partial(reduction.lift_policy, fallback_probabilities=fallback)
            preparation = preparation._replace(model=reduction.model, lift=lift)
    if optimum is None or probabilities is None:
        return preparation
    policy = TabularPolicy.from_probabilities(preparation.model, probabilities)
    statistics = PolicyEvaluation(preparation.model, policy).statistics
    return preparation._replace(
        optimum=Candidate(policy, statistics, compute_logits(policy.probabilities))
    )


def list_riskless_optima(model: Model) -> list[np.ndarray]:
    """Return the probabilities of the best policies that take only deterministic-reward actions."""
    optima = []
    for row_mask in ActionFilter(model, None).list_riskless_masks():
        reduction = Reduction(model, row_mask)
        optimum = compute_risk_neutral_optimum(reduction.model.problem)
        if optimum is not None:
            policy = TabularPolicy.from_probabilities(reduction.model, optimum.probabilities)
            lifted = reduction.lift_policy(policy, build_uniform_policy(model.problem))
            optima.append(lifted.probabilities)
    return optima


@np.errstate(divide="ignore")
def compute_logits(probabilities: np.ndarray) -> np.ndarray:
    """Return the softmax logits of `probabilities`, with −∞ for an action of probability 0."""
    return np.log(probabilities)


def _build_row_masks(
    action_filter: ActionFilter, objective: Objective
) -> dict[Restriction, np.ndarray]:
    """Return the state-action pairs of every restriction that applies to `objective`."""
    reference_values = [objective.settings.get(name) or 0.0 for name in ("level", "risk_free")]
    strict = action_filter.exclude_penalties(reference_values)
    lenient = action_filter.exclude_penalties(reference_values, ACTION_MASKING_REWARD)
    if objective.augments_state:
        return {Restriction.DEFAULT: strict, Restriction.PENALIZED: lenient}
    return {
        Restriction.DEFAULT: action_filter.exclude_exits(strict, in_all_states=False),
        Restriction.ABSORBING: action_filter.exclude_exits(strict, in_all_states=True),
        Restriction.PENALIZED: action_filter.exclude_exits(lenient, in_all_states=False),
    }


def _restrict_optimum(reduction: Reduction, probabilities: np.ndarray) -> np.ndarray | None:
    """Return the reduced model's optimum, which is recomputed if it has lost an optimal action."""
    restricted = reduction.restrict_probabilities(probabilities)
    if restricted is not None:
        return restricted
    optimum = compute_risk_neutral_optimum(reduction.model.problem)
    return None if optimum is None else optimum.probabilities
