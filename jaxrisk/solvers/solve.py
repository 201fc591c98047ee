"""Finds the best policy for one objective."""

import dataclasses
import functools
from typing import Any, Literal

import jax

from jaxrisk.algorithms.learner import Learner
from jaxrisk.algorithms.metrics import Callback, MetricsReporter
from jaxrisk.core.devices import prefer_host
from jaxrisk.core.errors import InputError
from jaxrisk.core.ranges import Seed
from jaxrisk.core.settings import validate_settings, validate_value
from jaxrisk.envs.log import TransitionLog, get_structure
from jaxrisk.envs.model import Model
from jaxrisk.envs.protocol import (
    Problem,
    check_has_return,
    get_cost_names,
    has_discrete_observations,
)
from jaxrisk.evaluation.conversion import build_policy_spec
from jaxrisk.evaluation.costs import estimate_costs
from jaxrisk.evaluation.evaluate import PolicyEvaluation, UserPolicy, validate_policy
from jaxrisk.evaluation.sampling import sample_policy
from jaxrisk.objectives import Objective
from jaxrisk.objectives.parse import (
    apply_measure_settings,
    convert_to_augmented,
    parse_objective,
    select_measure_settings,
)
from jaxrisk.runner.trainer import Progress
from jaxrisk.solvers.budget import SearchOptions
from jaxrisk.solvers.logs import solve_from_log
from jaxrisk.solvers.preparation import Restriction
from jaxrisk.solvers.selection import Candidate, get_bounded_value, is_candidate_feasible
from jaxrisk.solvers.session import (
    UNBOUNDED_MESSAGE,
    Session,
    compute_reported_measures,
    get_cost_tail,
)
from jaxrisk.solvers.solution import Solution
from jaxrisk.solvers.upper_bound import attains_bound

PolicyClass = Literal["stationary", "history"]


@prefer_host()
def solve(
    model: Model | Problem | TransitionLog,
    *,
    objective: Objective | None = None,
    algorithm: str | Learner | None = None,
    seeds: int | None = None,
    transitions: float | None = None,
    seed: int = 0,
    progress: Progress | None = None,
    callback: Callback | None = None,
    initial_policy: UserPolicy = None,
    policy_class: PolicyClass | None = None,
    **settings: Any,
) -> Solution:
    """Return the best policy found for an objective, as in `solve(model, max_variance=2)`.

    Args:
      model: The result of `load` or `from_log`, or any problem.
      objective: The objective, as an alternative to describing it with `settings`.
      algorithm: The learner for the search. The default is "exact" for a known model. For a
        simulator it is "ppo", and also "pathwise" if the simulator is differentiable. A `Learner`
        keeps its settings, except that an `Algorithm` runs without validation and that the search
        sets `margin`. Its `risk` is the default objective.
      seeds: The number of initial runs. By default it depends on the problem's size.
      transitions: The training transitions of a run that survives every round of the
        search. By default it depends on the problem's size.
      seed: The seed of the search. Another value gives an independent search.
      progress: Called with the work done and the total work.
      callback: Called with a dict of scalars after each segment of training, as for `train`. The
        estimates are medians over the segment's runs. A dynamic or linear program has no segments.
      initial_policy: A policy as `distribution` takes it, which is the result unless the search
        finds a better one. On a simulator, `ppo` and `pathwise` start one run by imitating it.
      policy_class: For an objective of the mean and the variance, "history" also searches the
        policies that observe the accumulated return, which may then discard reward when they are
        ahead. The default on a table is "stationary": they observe the state and, under a horizon,
        the time. A tail measure always needs "history".
      **settings: The objective as keywords: `maximize` or `minimize`; bounds such as
        `max_variance`, `max_std` and `min_cvar`; `max_cost` and `max_cost_cvar`, each a number or a
        dict by the name of the cost; and settings of measures such as `tail`.
        docs/solving.md lists them. With none, the mean is maximized.

    Returns:
      The policy with its statistics. Check `feasible`: if no feasible policy was found, this is the
      least infeasible one.

    Raises:
      InputError: If an argument is invalid, the algorithm does not support the problem or the
        objective, or the return does not converge.
    """
    source = model
    model = get_structure(source)
    baseline = None if initial_policy is None else validate_policy(model, initial_policy)
    policy_class = validate_value("policy_class", PolicyClass | None, policy_class)
    options = SearchOptions(
        algorithm,
        seeds,
        transitions,
        seed,
        progress,
        initial_policy=baseline,
        policy_class=policy_class,
        metrics=MetricsReporter(callback),
        is_approximate=isinstance(source, TransitionLog),
    )
    measure_settings = select_measure_settings(settings)
    objective = _resolve_objective(objective, options.learner, settings)
    objective = objective.resolve_costs(get_cost_names(model.problem))
    objective = _apply_policy_class(model, objective, policy_class)
    if measure_settings or (objective.augments_state and not objective.cost_constraints):
        check_has_return(model.problem)
    if isinstance(source, TransitionLog):
        solve_model = functools.partial(_solve_model, options=options, measure_settings={})
        seed = validate_value("seed", Seed, seed)
        return solve_from_log(source, objective, measure_settings, seed, solve_model)
    return _solve_model(model, objective, options, measure_settings)


def _solve_model(
    model: Model, objective: Objective, options: SearchOptions, measure_settings: dict[str, Any]
) -> Solution:
    """Return the better of the search's result and any initial policy."""
    baseline = options.initial_policy
    if baseline is None:
        return _search(model, objective, options, measure_settings)
    if not model.is_known:
        # The policy is a finalist of the search, so a faulty one must fail before that starts.
        sample_policy(build_policy_spec(model, baseline), jax.random.key(0), transitions=0)
        return _search(model, objective, options, measure_settings)
    evaluation = PolicyEvaluation(model, baseline, objective, options.seed)
    candidate = Candidate(baseline, evaluation.statistics)
    solution = _search(model, objective, options, measure_settings)
    is_better = (
        not solution.feasible or get_bounded_value(objective, candidate) > solution.objective
    )
    if solution.optimal or not (is_better and is_candidate_feasible(objective, candidate)):
        return solution
    returns, measures = compute_reported_measures(evaluation, measure_settings)
    costs, cost_episodes = estimate_costs(evaluation, get_cost_tail(objective, measure_settings))
    return dataclasses.replace(
        solution,
        optimal=attains_bound(objective, candidate.statistics, solution.upper_bound),
        costs=costs,
        cost_episodes=cost_episodes,
        policy=baseline,
        params=None,
        statistics=candidate.statistics,
        returns=returns,
        measures=measures,
    )


def _search(
    model: Model, objective: Objective, options: SearchOptions, measure_settings: dict[str, Any]
) -> Solution:
    """Solve with the default set of actions, and then with each alternative that could help."""
    session = Session(model, objective, options)
    solution = _solve_in_session(session, objective, measure_settings)
    is_neutral = (
        objective.is_variance_constrained_mean and solution.feasible and solution.mean_gap <= 0
    )
    if is_neutral or solution.optimal:
        return solution
    for restriction in session.preparation.alternatives:
        if restriction is Restriction.PENALIZED and solution.feasible:
            continue
        other_session = Session(model, objective, options, restriction)
        other = _solve_in_session(other_session, objective, measure_settings)
        if other.feasible and (not solution.feasible or other.objective > solution.objective):
            solution = other.replace_neutral(solution)
    return solution


def _resolve_objective(
    objective: Objective | None, learner: Learner | None, settings: dict[str, Any]
) -> Objective:
    measure_settings = select_measure_settings(settings)
    keys = [key for key in settings if settings[key] is not None and key not in measure_settings]
    if objective is None:
        if keys or learner is None:
            return parse_objective(**settings)
        objective = learner.risk
    elif not isinstance(objective, Objective):
        raise InputError(
            f"objective must be an Objective; got {objective!r}. To name a measure, pass maximize "
            "or minimize"
        )
    elif keys:
        raise InputError(f"pass either objective or {', '.join(keys)}, not both")
    return apply_measure_settings(validate_settings(objective), measure_settings)


def _apply_policy_class(model: Model, objective: Objective, policy_class: str | None) -> Objective:
    """Return `objective` with the update rule that searches `policy_class`."""
    needs_history = objective.augments_state and not objective.has_only_cost_risk
    if policy_class == "stationary" and needs_history:
        raise InputError(
            "policy_class='stationary' supports either one constraint on the mean or the variance, "
            "or constraints on costs; for this objective use policy_class='history'"
        )
    if policy_class == "stationary" and not has_discrete_observations(model.problem):
        raise InputError(
            "policy_class='stationary' needs a table; for a simulator's policy that ignores the "
            "accumulated return, pass algorithm=ppo(observes_return=False)"
        )
    if policy_class != "history" or objective.is_risk_neutral:
        return objective
    if model.problem.average:
        raise InputError("policy_class='history' needs a return; give a discount or a horizon")
    return convert_to_augmented(objective)


def _solve_in_session(
    session: Session, objective: Objective, measure_settings: dict[str, Any]
) -> Solution:
    is_unbounded = session.preparation.is_unbounded
    if objective.scale is not None and not is_unbounded:
        std = float(session.neutral.statistics.value.variance) ** 0.5
        objective = dataclasses.replace(objective, scale=std or 1.0)
    is_neutral = objective.is_risk_neutral
    if is_neutral and is_unbounded:
        raise InputError(UNBOUNDED_MESSAGE)
    optimum = session.preparation.optimum
    may_use_optimum = objective.is_variance_constrained_mean and session.algorithm_name == "exact"
    if may_use_optimum and optimum and is_candidate_feasible(objective, optimum):
        return session.build_solution(objective, optimum, measure_settings)
    (candidate,) = session.solve([objective])
    neutral = candidate if is_neutral else None
    return session.build_solution(objective, candidate, measure_settings, neutral)
