"""Solves a known model exactly under constraints on expected costs."""

import contextlib
from collections.abc import Iterator
from typing import cast

import numpy as np

from jaxrisk.core.errors import InputError
from jaxrisk.envs.model import Model
from jaxrisk.evaluation.evaluate import PolicyEvaluation
from jaxrisk.objectives import Objective, ReturnStatistics
from jaxrisk.planning.cost_program import CostMixture, CostProgram
from jaxrisk.policies.adaptive import AdaptivePolicy
from jaxrisk.policies.tabular import TabularPolicy
from jaxrisk.solvers.preparation import compute_logits
from jaxrisk.solvers.selection import Candidate, is_candidate_feasible, select_by_bounds

MAX_REPAIRS = 3
MAX_ROUNDING_ERROR = 1e-4
"""A policy whose mean or cost differs from the program's by a larger fraction does not have the
mixture's occupancy."""


def solve_expected_costs(model: Model, objective: Objective, program: CostProgram) -> Candidate:
    """Return the optimal policy or, if the constraints cannot be met, the least infeasible one."""
    bounds = np.array([constraint.bound for constraint in objective.cost_constraints])
    mixture, feasibility = program.solve(bounds)
    multipliers = np.append(np.zeros(len(objective.return_constraints)), mixture.multipliers)

    def evaluate(policy: TabularPolicy | AdaptivePolicy) -> Candidate:
        params = compute_logits(policy.probabilities) if isinstance(policy, TabularPolicy) else None
        statistics = PolicyEvaluation(model, policy, objective).statistics
        return Candidate(policy, statistics, params, multipliers=multipliers)

    candidates = []
    margins = np.zeros(len(bounds))
    weights = mixture.weights
    with contextlib.suppress(InputError):  # Its return may not converge.
        for _ in range(1 + MAX_REPAIRS):
            candidate = evaluate(
                TabularPolicy.from_probabilities(model, program.mix_columns(weights))
            )
            candidates.append(candidate)
            costs = -cast(ReturnStatistics, candidate.statistics.low).signed_measures[
                -len(bounds) :
            ]
            loss = mixture.value - candidate.statistics.value.mean
            if loss > MAX_ROUNDING_ERROR * abs(mixture.value):
                break
            if (
                is_candidate_feasible(objective, candidate)
                or feasibility.value < -MAX_ROUNDING_ERROR
            ):
                return candidate
            margins += 2 * np.maximum(costs - bounds, 0)
            if (margins > MAX_ROUNDING_ERROR * abs(bounds)).any():
                break
            weights = program.solve(bounds - margins)[0].weights
    for policy in _iterate_alternatives(model, program, mixture, bounds):
        with contextlib.suppress(InputError):
            candidates.append(evaluate(policy))
    if not candidates:
        raise InputError(
            "with discount=1, the best policy's rewards or costs never end; set discount < 1 or a "
            "horizon"
        )
    return select_by_bounds(objective, candidates)


def _iterate_alternatives(
    model: Model, program: CostProgram, mixture: CostMixture, bounds: np.ndarray
) -> Iterator[TabularPolicy | AdaptivePolicy]:
    """Yield policies for an undiscounted problem in which no stationary policy equals `mixture`.

    That happens if one column stays forever in states that another one leaves.
    """
    one_hot = np.eye(model.action_mask.shape[1])
    actions = program.actions[program.find_feasible_column(bounds)]
    yield TabularPolicy.from_probabilities(model, one_hot[actions.ravel()])
    if model.problem.average:
        return
    indices = np.flatnonzero(mixture.weights)
    yield AdaptivePolicy(
        mixture_weights=mixture.weights[indices],
        thresholds=np.zeros(len(indices)),
        row_indices=np.array([program.actions[index] for index in indices])[..., None],
        probabilities=one_hot,
        discounted_values=np.zeros((1, 1)),
        scale=np.ones(1),
        surplus_edges=np.zeros(0),
        labels=model.labels.to_tuples(),
    )
