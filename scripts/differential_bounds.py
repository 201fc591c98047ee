"""The part of `differential.py` that tests `upper_bound`: no enumerated policy may beat it.

Every policy is compared with the bounds for constraints that it satisfies with no slack.
"""

import itertools
import math
from fractions import Fraction

import numpy as np
import oracle

import jaxrisk
from jaxrisk.evaluation.returns import build_nan_statistics
from jaxrisk.measures import CVaR, Entropic, Mean, Variance
from jaxrisk.solvers.preparation import prepare_table
from jaxrisk.solvers.upper_bound import OptimumBounds

MAX_DETERMINISTIC_POLICIES = 9
MAX_TREE_DEPTH = 4
LATTICE_WORK = 2e5
"""The bounds must also hold on a coarse lattice."""


def list_markov_policies(case):
    """Return deterministic policies, all of them in a small model, and two random ones."""
    mask = case.model.action_mask
    choices = list(itertools.product(*map(np.flatnonzero, mask)))
    indices = case.rng.permutation(len(choices))[:MAX_DETERMINISTIC_POLICIES]
    tables = [np.eye(mask.shape[1])[list(choices[index])] for index in indices]
    policies = [jaxrisk.TabularPolicy.from_probabilities(case.model, table) for table in tables]
    return [*policies, case.sample_policy(), case.sample_policy()]


def list_history_references(case, references):
    """Return the statistics of the history-dependent optima of a few utilities, if enumerable."""
    mdp = case.mdp
    is_noisy = case.model.mdp.reward_noise is not None
    if not references or is_noisy or not mdp.horizon or mdp.horizon > MAX_TREE_DEPTH:
        return []
    results = []
    for reference in references[:3]:
        mean = reference["mean"][0]
        target = mean + Fraction(math.sqrt(reference["variance"][0]))
        for utility in (
            lambda value, target=target: -((value - target) ** 2),
            lambda value, mean=mean: value / 8 + min(value - mean, 0),
        ):
            atoms = oracle.optimize_utility(mdp, utility)
            results.append(case.compute_atom_statistics(atoms, atoms))
    return results


def list_queries(case, reference):
    """Yield objectives that the policy with `reference` is feasible for, and its value in each."""
    measures = {
        "mean": Mean(),
        "variance": Variance(),
        "cvar": CVaR(case.settings["tail"]),
        "entropic": Entropic(case.settings["aversion"]),
    }
    signed = {
        name: min(measure.sign * end for end in reference[name])
        for name, measure in measures.items()
        if name in reference and math.isfinite(reference[name][0])
    }
    for name, constrained in itertools.product(signed, [None, *signed]):
        if constrained is None:
            yield jaxrisk.Objective(measures[name]), signed[name]
        elif name != constrained and "mean" in (name, constrained):
            measure = measures[constrained]
            bound = measure.sign * np.nextafter(float(signed[constrained]), -np.inf)
            constraint = jaxrisk.Constraint(measure, float(bound))
            yield jaxrisk.Objective(measures[name], [constraint]), signed[name]


def check_bound(case, bounds, objective, reference, value):
    statistics = build_nan_statistics(objective)
    estimate = statistics.value._replace(
        mean=np.float64(reference["mean"][0]),
        variance=np.float64(reference.get("variance", [0])[0]),
    )
    if objective.augments_state:
        estimate = estimate._replace(
            signed_measures=np.full(1 + len(objective.constraints), float(value))
        )
    multipliers = np.full(len(objective.constraints), case.rng.choice([np.nan, 0.3, 3]))
    bound = bounds.bound_objective(objective, statistics._replace(value=estimate), multipliers)
    case.counts["upper bounds"] += 1
    if not value <= bound:
        case.false_claims.append(f"{objective}: the value {float(value)} exceeds the bound {bound}")


def build_bounds(problem):
    preparation = prepare_table(jaxrisk.Model.from_problem(problem), jaxrisk.VarianceLimit(), None)
    optimum = preparation.optimum
    variance = math.inf if optimum is None else float(optimum.statistics.value.variance)
    return OptimumBounds(problem, preparation.max_mean, variance, LATTICE_WORK)


def check_risk_bounds(case, policies):
    """Compare the bounds under constraints on the return with the oracle's policies."""
    if case.mdp.horizon or case.mdp.discount < 0.5:
        policies = [*policies, case.sample_adaptive_policy()]
    references = [case.compute_reference(policy, not case.mdp.average) for policy in policies]
    references = [reference for reference in references if reference and "mean" in reference]
    references += list_history_references(case, [row for row in references if "variance" in row])
    bounds = build_bounds(case.model.problem) if references else None
    for reference in references:
        for objective, value in list_queries(case, reference):
            check_bound(case, bounds, objective, reference, value)


def check_cost_bounds(case, policies):
    """Add two costs to the model, and compare the linear program's bound with the same policies."""
    costs = {name: case.rng.permutation([abs(row[4]) for row in case.rows]) for name in "ab"}
    signal_mdps = [
        oracle.Mdp.from_rows(
            [(*row[:4], cost, 0) for row, cost in zip(case.rows, column, strict=True)],
            len(case.mdp.outcomes),
            *case.mdp[1:],
        )
        for column in costs.values()
    ]
    bounds = None
    for policy in policies[-4:]:
        table = policy.probabilities[: len(case.mdp.outcomes)]
        moments = [
            oracle.compute_moments(mdp, [mdp.build_chain(table)])
            for mdp in (case.mdp, *signal_mdps)
        ]
        if None in moments:
            continue
        (mean, variance), *cost_moments = moments
        limits = [float(np.nextafter(float(cost), np.inf)) for cost, _ in cost_moments]
        objective = jaxrisk.TailGoal("mean", max_cost=dict(zip(costs, limits, strict=True)))
        bounds = bounds or build_bounds(case.build_problem(costs))
        check_bound(case, bounds, objective, {"mean": [mean], "variance": [variance]}, mean)


def check_upper_bounds(case):
    policies = list_markov_policies(case)
    with case.track_query("upper bound", has_result=True):
        check_risk_bounds(case, policies)
        check_cost_bounds(case, policies)
