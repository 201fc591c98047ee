"""The algorithms by name, and the rule that selects a default one."""

import inspect
from collections.abc import Callable

from jaxrisk.algorithms import presets
from jaxrisk.algorithms.learner import Learner, check_is_learner
from jaxrisk.core.errors import InputError, get_registered
from jaxrisk.envs.horizon import KnownModel
from jaxrisk.envs.host import is_on_host
from jaxrisk.envs.protocol import Problem, has_discrete_observations
from jaxrisk.objectives import Objective

ALGORITHMS: dict[str, Callable[..., Learner]] = {
    "spsa": presets.spsa,
    "sf": presets.sf,
    "spsa-newton": presets.spsa_newton,
    "sf-newton": presets.sf_newton,
    "score": presets.score,
    "score-probing": presets.score_probing,
    "rs-ac": presets.rs_ac,
    "compatible-ac": presets.compatible_ac,
    "natural-ac": presets.natural_ac,
    "exact": presets.exact,
    "pifa": presets.pifa,
    "reinforce": presets.reinforce,
    "tamar": presets.tamar,
    "mvp": presets.mvp,
    "mvpi": presets.mvpi,
    "cvar-ac": presets.cvar_ac,
    "cvar-pg": presets.cvar_pg,
    "ppo": presets.ppo,
    "pathwise": presets.pathwise,
}
BUILT_IN_NAMES = frozenset(ALGORITHMS)


def register_algorithm(name: str, factory: Callable[..., Learner]) -> None:
    """Make an algorithm available by name to `sweep`, `solve` and `frontier`.

    Args:
      name: A name in lower case. Registering it again replaces the factory.
      factory: A `Learner` subclass, or a function that returns a learner, such as a built-in
        algorithm with another estimator. It is called with no arguments, or with the keyword `risk`
        to set the objective.

    Raises:
      InputError: If `name` is malformed or built in, or `factory` does not return a `Learner`.
    """
    if not isinstance(name, str) or not name or name != name.strip().lower():
        raise InputError(f"name must be in lower case with no surrounding spaces; got {name!r}")
    if name in BUILT_IN_NAMES:
        raise InputError(f"'{name}' is a built-in algorithm; choose another name")
    if not callable(factory):
        raise InputError(f"factory must be a class or a function; got {type(factory).__name__}")
    check_is_learner(factory())
    ALGORITHMS[name] = factory


def make_algorithm(name: str, *, average: bool = False, risk: Objective | None = None) -> Learner:
    """Return the algorithm `name` with its default settings.

    Args:
      average: Selects the average-reward variant, if the algorithm has one.
      risk: Replaces the algorithm's default objective.
    """
    factory = get_registered("algorithm", name, ALGORITHMS)
    arguments: dict[str, object] = {} if risk is None else {"risk": risk}
    if "average" in inspect.signature(factory).parameters:
        arguments["average"] = average
    return factory(**arguments)


def select_algorithm_name(
    problem: Problem, objective: Objective | None, name: str | None, *, for_solver: bool
) -> str:
    """Return the name of the algorithm to run.

    Args:
      name: The user's choice, or None for the default.
      for_solver: Whether the algorithm drives `solve` rather than a sweep. `solve` reads a known
        model by default, and replaces `score` and `cvar-ac` with `score-probing` if the
        observations are discrete and the problem has no features.
    """
    augments_state = objective is not None and objective.augments_state
    is_discrete = has_discrete_observations(problem)
    if name is None:
        if for_solver and isinstance(problem, KnownModel) and not augments_state:
            name = "exact"
        elif is_on_host(problem):
            name = "ppo"
        elif problem.average:
            name = "rs-ac"
        elif for_solver:
            name = "score"
        elif augments_state:
            name = "cvar-ac"
        else:
            name = "spsa" if is_discrete else "score"
    is_table = is_discrete and problem.features is None
    return "score-probing" if for_solver and is_table and name in ("score", "cvar-ac") else name
