"""Chooses a population search's learner, size and length from the size of the problem."""

import dataclasses
import math
from collections.abc import Callable
from typing import Annotated, NamedTuple

import jax
import numpy as np
from annotated_types import Ge, Le

from jaxrisk.algorithms.learner import Learner, check_is_learner
from jaxrisk.algorithms.metrics import MetricsReporter
from jaxrisk.algorithms.primal_dual import Algorithm
from jaxrisk.algorithms.registry import BUILT_IN_NAMES, make_algorithm, select_algorithm_name
from jaxrisk.algorithms.training import plan_run
from jaxrisk.core.errors import InputError
from jaxrisk.core.settings import configure, replace_fields, validate_value
from jaxrisk.envs.horizon import KnownModel
from jaxrisk.envs.protocol import Problem, has_discrete_observations
from jaxrisk.estimators.exact import ExactEstimator
from jaxrisk.evaluation.sampling import MonteCarloSample
from jaxrisk.objectives import Objective
from jaxrisk.planning.learnability import check_learnable
from jaxrisk.policies.spec import PolicySpec
from jaxrisk.policies.trained import TrainedPolicy
from jaxrisk.runner.placement import Placement, Workload, choose_placement
from jaxrisk.runner.trainer import Progress
from jaxrisk.solvers.refinement import can_refine

SeedCount = Annotated[int, Ge(1), Le(2**16)]


class SearchLimits(NamedTuple):
    """The maximum number of runs, of iterations per run, and of their total cost."""

    seed_count: int
    iterations: int
    cost: float


EXACT_LIMITS = SearchLimits(160, 1500, 25.0)
"""For a learner that reads the model. The cost is in estimated seconds."""
TABLE_LIMITS = SearchLimits(84, 10_000, 1.7e9)
SIMULATOR_LIMITS = SearchLimits(84, 5000, 1.7e8)
"""For a model-free learner. The cost is in transitions, and iterations have the default length."""
MIN_SEED_COUNT = 8
APPROXIMATE_SEED_COUNT = 16
"""More runs would gain less on an estimated model than its margin for estimation error costs."""
LONG_RUN_SECONDS = 15.0
"""A search with longer runs has half as many if `refinement` follows it."""
MAX_ACCELERATOR_SEEDS = 1024
"""Further runs cost an accelerator no time, but are selected and mutated on the host."""
RUN_FRACTION = 0.45
"""The work of a search, relative to training all of its initial runs to the end."""
SEEDS_PER_FREE_PROBABILITY = 16
"""Caps the runs of an exact search, since a policy with few free probabilities (the number of
actions minus 1, summed over the states) has few local optima."""
NEGLIGIBLE_MULTIPLIER = 1e-4
"""The number of units from which the multiplier of a run that maximizes the mean first grows."""
MAX_AUGMENTED_PAIRS = 2**15
"""A large model uses fewer levels of the accumulated return, so that the augmented problem has
about this many state-action pairs at most."""


@dataclasses.dataclass(frozen=True)
class SearchOptions:
    """The arguments of `solve` other than the model and the objective.

    Attributes:
      exact_length_factor: A factor on the default number of iterations of an exact search.
      initial_policy: The user's policy, validated for the model, or None.
      policy_class: As for `solve`.
      metrics: Reports to the user's callback, or None.
      is_approximate: Whether the model was estimated from a log. Its error then exceeds any
        numerical one, so the solution gets no bounds, and no estimates of its costs.
    """

    algorithm: str | Learner | None
    seeds: int | None
    transitions: float | None
    seed: int
    progress: Progress | None
    exact_length_factor: float = 1.0
    initial_policy: TrainedPolicy | None = None
    policy_class: str | None = None
    metrics: MetricsReporter | None = None
    is_approximate: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.algorithm, str | None):
            check_is_learner(self.algorithm)

    @property
    def algorithm_name(self) -> str | None:
        """`algorithm` stripped and in lowercase if it is a string, and otherwise None."""
        return self.algorithm.strip().lower() if isinstance(self.algorithm, str) else None

    @property
    def learner(self) -> Learner | None:
        """The learner that `algorithm` specifies, or None for the default."""
        return make_algorithm(self.algorithm) if isinstance(self.algorithm, str) else self.algorithm


class SearchBudget(NamedTuple):
    """The configuration of a population search.

    Attributes:
      name: The learner's registered name, or None if the user passed an instance.
      learner: The resolved learner.
      seed_count: The number of initial runs.
      iterations: The length of a run that survives every round.
      placement: The devices that train the runs.
      pilot_transitions: The transitions that were simulated to choose these values.
      episode_length: The number of steps for which the pilot's episodes had to be simulated.
    """

    name: str | None
    learner: Learner
    seed_count: int
    iterations: int
    placement: Placement
    pilot_transitions: int = 0
    episode_length: int = 0


def choose_budget(
    problem: Problem,
    objective: Objective,
    options: SearchOptions,
    split_key: Callable[[], jax.Array],
) -> SearchBudget:
    """Return the search's configuration. `split_key` gives the key of any pilot simulation."""
    name = None
    learner = options.algorithm
    if not isinstance(learner, Learner):
        name = select_algorithm_name(problem, objective, options.algorithm_name, for_solver=True)
        learner = make_algorithm(name, average=problem.average)
    learner = replace_fields(learner, {"risk": objective}).on(problem).validate()
    learner.check(problem)
    if not _handles_multiple_classes(learner, problem):
        check_learnable(problem)
    seed_count = options.seeds
    if seed_count is not None:
        seed_count = validate_value("seeds", SeedCount, seed_count)
    pilot_transitions = episode_length = 0
    if learner.model_free:
        pilot = MonteCarloSample(
            PolicySpec(problem, learner.policy, learner.policy.init(problem)), split_key()
        )
        if pilot.ensure_batches(1).failure_message:
            raise InputError(pilot.failure_message)
        pilot_transitions = pilot.transitions
        episode_length = pilot.episode_length
    if isinstance(learner, Algorithm):
        learner = _adapt_to_population(learner, problem, is_preset=name in BUILT_IN_NAMES)
    cost, limits = _estimate_iteration_cost(learner, problem)
    # As the cost grows, the number of runs first falls to 4 · MIN_SEED_COUNT. The runs then shorten
    # to a quarter of `limits.iterations`, and finally their number falls to MIN_SEED_COUNT.
    affordable_iterations = limits.cost / (4 * MIN_SEED_COUNT * cost)
    iterations = int(np.clip(affordable_iterations, limits.iterations / 4, limits.iterations))
    transitions = options.transitions
    if transitions is None:
        transitions = learner.count_transitions(iterations)
    learner, iterations = plan_run(learner, problem, transitions)
    cost, _ = _estimate_iteration_cost(learner, problem)
    if seed_count is None:
        affordable_seeds = limits.cost / (iterations * cost)
        min_seed_count = MIN_SEED_COUNT
        is_refined = not learner.model_free and can_refine(problem, objective)
        if is_refined and iterations * cost > LONG_RUN_SECONDS:
            min_seed_count //= 2
        seed_count = int(np.clip(affordable_seeds, min_seed_count, limits.seed_count))
        if options.is_approximate and not learner.model_free:
            seed_count = min(seed_count, APPROXIMATE_SEED_COUNT)
    if options.transitions is None and not learner.model_free:
        iterations = round(options.exact_length_factor * iterations)
    workload = Workload.from_learner(learner, problem, iterations, seed_count)
    placement = choose_placement(workload._replace(run_count=math.ceil(RUN_FRACTION * seed_count)))
    if options.seeds is None and not placement.profile.is_cpu:
        capacity = workload.count_concurrent_runs(placement.profile)
        seed_count = max(seed_count, min(capacity, MAX_ACCELERATOR_SEEDS))
    return SearchBudget(
        name, learner, seed_count, iterations, placement, pilot_transitions, episode_length
    )


def _handles_multiple_classes(learner: Learner, problem: Problem) -> bool:
    """Return whether `learner` is the tabular exact gradient, which needs no ergodicity check."""
    is_exact = isinstance(learner, Algorithm) and type(learner.gradient) is ExactEstimator
    return is_exact and len(learner.describe_params(problem).shape) == 2


def _adapt_to_population(algorithm: Algorithm, problem: Problem, is_preset: bool) -> Algorithm:
    """Disable what a search does itself: selecting policies, and phasing in the constraints."""
    changes: dict[str, float] = {"validation.enabled": False}
    if is_preset:
        changes |= {"multiplier.warm_up": 0, "multiplier.offset": NEGLIGIBLE_MULTIPLIER}
    if is_preset and algorithm.threshold is not None:
        affordable_levels = MAX_AUGMENTED_PAIRS / np.size(problem.action_mask)
        odd_levels = int(np.clip(affordable_levels, 5, algorithm.threshold.levels)) | 1
        settings = algorithm.risk.settings
        rarest_probability = min(settings["tail"], settings["max_chance"] or 1)
        # The memory holds about 100 episodes from the rarest tail that the objective uses.
        memory = int(np.clip(100 / rarest_probability, 1024, 2**14))
        changes |= {
            "threshold.levels": odd_levels,
            "threshold.memory": memory,
            "threshold.warm_up": 100,
        }
    return configure(algorithm, changes)


def _estimate_iteration_cost(learner: Learner, problem: Problem) -> tuple[float, SearchLimits]:
    """Return the cost of one iteration of one run, and the limits in the same unit."""
    if learner.model_free:
        transitions = learner.count_transitions(2) - learner.count_transitions(1)
        if has_discrete_observations(problem):
            return transitions, TABLE_LIMITS
        return transitions, SIMULATOR_LIMITS
    if not isinstance(problem, KnownModel):
        raise InputError("this algorithm reads the model, and a simulator has none; use score")
    free_probability_count = np.sum(np.sum(problem.action_mask, axis=1) - 1)
    max_seeds = min(
        EXACT_LIMITS.seed_count, SEEDS_PER_FREE_PROBABILITY * (1 + free_probability_count)
    )
    return learner.estimate_iteration_seconds(problem), EXACT_LIMITS._replace(
        seed_count=int(max_seeds)
    )
