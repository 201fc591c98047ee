"""Evaluates policies. Only this module chooses among the three methods.

1. Exact moments, by solving linear systems: for a Markov policy in a known model.
2. A return distribution with guaranteed bounds: for any policy in a known model of modest size.
3. Monte Carlo sampling with confidence intervals: for everything else.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxrisk.core.concurrency import map_after_first
from jaxrisk.core.cost_names import resolve_cost_name
from jaxrisk.core.errors import InputError, prefix_errors
from jaxrisk.core.moments import Moments
from jaxrisk.core.ranges import Seed
from jaxrisk.core.settings import validate_value
from jaxrisk.envs.model import Model
from jaxrisk.envs.protocol import (
    get_cost_names,
    has_discrete_observations,
)
from jaxrisk.envs.signals import scalarize_table
from jaxrisk.evaluation.atoms import TooLargeError
from jaxrisk.evaluation.bounded import BoundedReturnDistribution, bound_expected_cost
from jaxrisk.evaluation.confidence_intervals import Z_95
from jaxrisk.evaluation.conversion import build_policy_spec, build_trained_policy
from jaxrisk.evaluation.held_out import HeldOutSample, has_held_out_states
from jaxrisk.evaluation.returns import (
    IntervalEstimate,
    ReturnDistribution,
    StatisticsWithBounds,
    build_nan_statistics,
)
from jaxrisk.evaluation.sampling import MonteCarloSample, sample_policy
from jaxrisk.evaluation.signals import estimate_with_costs, select_cost_spec
from jaxrisk.measures import Mean
from jaxrisk.networks.mlp import MLP
from jaxrisk.objectives import Objective, VarianceLimit
from jaxrisk.planning.arguments import build_uniform_policy, validate_probabilities
from jaxrisk.planning.bounded_moments import bound_start_moments
from jaxrisk.planning.evaluation import describe_evaluation_failure
from jaxrisk.policies.adaptive import AdaptivePolicy
from jaxrisk.policies.function import FunctionPolicy
from jaxrisk.policies.neural import NetworkPolicy
from jaxrisk.policies.spec import PolicySpec
from jaxrisk.policies.tabular import TabularPolicy
from jaxrisk.policies.trained import TrainedPolicy
from jaxrisk.policies.trained_network import TrainedNetworkPolicy

UserPolicy: TypeAlias = TrainedPolicy | Callable[..., Any] | ArrayLike | None

SCREENING_BATCHES = 4
"""The size of the small sample that screens a policy, in batches of `MonteCarloSample`."""
SCREENING_Z = 3.2
"""Screening rejects a policy that violates a constraint by this many standard errors."""


class EvaluationBudget(NamedTuple):
    """How much work an evaluation may take.

    Attributes:
      transitions: The size of a Monte Carlo sample, in transitions.
      bounding_work: The outcomes that a pass over a known model may process; None for the default.
        With 0, the distribution is sampled.
      screens: Whether to draw a small sample first. The full sample then follows only if the
        objective is constrained and the policy may be feasible.
      z: The half-width of confidence intervals in standard errors.
    """

    transitions: float = 2**24
    bounding_work: float | None = None
    screens: bool = False
    z: float = Z_95


@dataclasses.dataclass
class PolicyEvaluation:
    """The evaluation of one policy. Each result is computed when it is first requested.

    Attributes:
      model: The model to evaluate on.
      policy: A trained policy, or a learner's policy with its parameters.
      objective: Determines which measures `statistics` holds.
      seed: The seed of any Monte Carlo sample.
      stream: Distinguishes independent samples that have the same seed.
      budget: How much work the evaluation may take.
      known_distribution: The return distribution if it has already been computed, or else None.
    """

    model: Model
    policy: TrainedPolicy | PolicySpec
    objective: Objective = dataclasses.field(default_factory=VarianceLimit)
    seed: int = 0
    stream: int = 0
    budget: EvaluationBudget = dataclasses.field(default_factory=EvaluationBudget)
    known_distribution: ReturnDistribution | None = None
    _cost_evaluations: dict[str, "PolicyEvaluation"] = dataclasses.field(
        default_factory=dict, init=False, repr=False
    )

    @functools.cached_property
    def statistics(self) -> StatisticsWithBounds:
        """The statistics that the objective depends on, with their intervals.

        Raises:
          InputError: If the policy's return cannot be evaluated.
        """
        if self.objective.cost_constraints:
            return estimate_with_costs(self.objective, self.estimate_signal)
        return self.estimate_signal(None, self.objective)

    def estimate_signal(self, name: str | None, objective: Objective) -> StatisticsWithBounds:
        """Evaluate an objective without costs on the reward, or on the negated cost `name`."""
        if name is not None:
            name = resolve_cost_name(name, get_cost_names(self.model.problem))
            with prefix_errors(f"with the cost {name} as the reward"):
                return self._estimate_cost(name, objective)
        if has_exact_method(self.model, objective) and isinstance(
            policy := self._trained_policy, TabularPolicy
        ):
            return _bound_moments(self.model, policy)
        if self._bounds is not None:
            return self._bounds.estimate_statistics(objective)
        return self.sample.estimate_statistics(objective, self.budget.z)

    @functools.cached_property
    def distribution(self) -> ReturnDistribution:
        """The return distribution: bounded if possible, and otherwise sampled."""
        return self._bounds or self.sample.build_distribution(self.budget.z)

    @functools.cached_property
    def sample(self) -> MonteCarloSample | HeldOutSample:
        """The Monte Carlo sample."""
        if self._screening_sample is not None:
            return self._screening_sample
        return sample_policy(self._spec, make_key(self.seed, self.stream), self.budget.transitions)

    @functools.cached_property
    def _screening_sample(self) -> MonteCarloSample | None:
        """The small sample if `budget.screens` and the full one is not needed, or else None."""
        spec = self._spec
        objective = self.objective
        # Only a full sample can show that the chain of an average reward has mixed.
        if not self.budget.screens or spec.problem.average or has_held_out_states(spec.problem):
            return None
        sample = MonteCarloSample(
            spec, make_key(self.seed, self.stream + 1), objective.augments_state
        )
        _, low, high, _ = sample.ensure_batches(SCREENING_BATCHES).estimate_statistics(
            objective, SCREENING_Z
        )
        may_be_feasible = objective.is_feasible(low) or objective.is_feasible(high)
        return None if objective.is_constrained and may_be_feasible else sample

    def _estimate_cost(self, name: str, objective: Objective) -> StatisticsWithBounds:
        policy = self._trained_policy if self.model.is_known else None
        is_adaptive = isinstance(policy, AdaptivePolicy) and policy.observes_return
        if is_adaptive and objective.is_risk_neutral:
            mean = bound_expected_cost(self.model, cast(AdaptivePolicy, policy), name)
            if mean is not None:
                negated_mean = IntervalEstimate(-mean.value, -mean.high, -mean.low)
                # The enumeration does not compute the cost's variance.
                return StatisticsWithBounds.from_intervals(
                    negated_mean, IntervalEstimate(0.0, 0.0, math.inf)
                )
        return self._get_cost_evaluation(name).estimate_signal(None, objective)

    def _get_cost_evaluation(self, name: str) -> "PolicyEvaluation":
        if name in self._cost_evaluations:
            return self._cost_evaluations[name]
        policy: Any = self._trained_policy if self.model.is_known else None
        if isinstance(policy, TabularPolicy | AdaptivePolicy) and not policy.observes_return:
            model = self.model._replace(
                problem=scalarize_table(self.model.problem, 0.0, {name: 1.0})
            )
        else:
            # The policy must still observe the accumulated reward, so the cost can only be sampled.
            policy = select_cost_spec(self._spec, name)
            model = self.model._replace(problem=policy.problem)
        # Screening has decided, for all signals, whether the full sample is needed.
        budget = self.budget
        if budget.screens and not model.is_known:
            budget = budget._replace(screens=self._screening_sample is not None)
        objective = Objective(Mean(), augments_state=True)  # Its sample stores every return.
        evaluation = PolicyEvaluation(model, policy, objective, self.seed, self.stream, budget)
        return self._cost_evaluations.setdefault(name, evaluation)

    @functools.cached_property
    def _spec(self) -> PolicySpec:
        if isinstance(self.policy, PolicySpec):
            return self.policy
        return build_policy_spec(self.model, self.policy)

    @functools.cached_property
    def _trained_policy(self) -> TrainedPolicy:
        if isinstance(self.policy, PolicySpec):
            return build_trained_policy(self.model, self.policy)
        return self.policy

    @functools.cached_property
    def _bounds(self) -> ReturnDistribution | None:
        """The bounded distribution, or None if the model cannot bound the objective's measures."""
        bounds = self.known_distribution
        has_bounds = self.model.is_known and not isinstance(self.policy, FunctionPolicy)
        if bounds is None and has_bounds and self.budget.bounding_work != 0:
            with contextlib.suppress(TooLargeError):
                policy: Any = self._trained_policy
                bounds = BoundedReturnDistribution.from_policy(
                    self.model, policy, self.budget.bounding_work
                )
        if bounds is not None and self.objective.augments_state:
            # A user-defined measure has bounds only if every return can be enumerated.
            intervals = map(bounds.measure, self.objective.measures)
            if any((low, high) == (-math.inf, math.inf) for _, low, high in intervals):
                return None
        return bounds


def make_key(seed: int, stream: int) -> jax.Array:
    """Return the PRNG key of `stream`. For stream 0, it equals `jax.random.key(seed)`."""
    data = jnp.array([stream, validate_value("seed", Seed, seed)], np.uint32)
    return jax.random.wrap_key_data(data, impl="threefry2x32")


def has_exact_method(model: Model, objective: Objective) -> bool:
    """Return whether linear systems give a Markov policy's statistics for `objective`."""
    return model.is_known and not objective.augments_state


def evaluate_policies(
    get_evaluation: Callable[[int], PolicyEvaluation],
    count: int,
    compute_moments: Callable[[], Moments] | None = None,
) -> StatisticsWithBounds:
    """Evaluate a batch of policies whose models and objectives have the same structure.

    Args:
      get_evaluation: Returns the evaluation of the policy with a given index.
      count: The number of policies.
      compute_moments: A compiled shortcut for the exact method. It returns the moments of all the
        policies, shape [count], with NaN where it cannot verify them. If None, each policy is
        evaluated separately.

    Returns:
      Arrays with a leading axis of length `count`. They are NaN for a policy whose return cannot be
      evaluated.
    """

    def evaluate(index: int) -> StatisticsWithBounds:
        evaluation = get_evaluation(index)
        try:
            return evaluation.statistics
        except InputError:
            return build_nan_statistics(evaluation.objective)

    example = get_evaluation(0)
    if compute_moments is None or not has_exact_method(example.model, example.objective):
        results = map_after_first(evaluate, range(count))
        return jax.tree.map(lambda *leaves: np.array(leaves), *results)
    intervals = np.array([compute_moments()] * 3)  # (value, low, high)
    for index in np.flatnonzero(np.isnan(intervals[0, 0])).tolist():
        intervals[..., index] = evaluate(index)[:3]
    value, low, high = (Moments(*moments) for moments in intervals)
    return StatisticsWithBounds(value, low, high)


def validate_policy(model: Model, policy: UserPolicy) -> TrainedPolicy:
    """Return a user's `policy` as a trained policy that fits `model`. None is the uniform one."""
    problem = model.problem
    if callable(policy) and not isinstance(policy, TrainedPolicy):
        policy = FunctionPolicy.from_callable(policy)
    if isinstance(policy, TrainedPolicy):
        policy.check_compatible(model)
        if not isinstance(policy, TabularPolicy):
            return policy
        policy = policy.probabilities
    if not has_discrete_observations(problem):
        if policy is not None:
            raise InputError(
                "for a simulator, policy must be a function, or a trained policy from solve, "
                f"policy_of or load_policy; got {type(policy).__name__}"
            )
        linear_policy = NetworkPolicy(MLP(layers=0))
        return TrainedNetworkPolicy(problem, linear_policy, linear_policy.init(problem))
    if policy is None:
        return TabularPolicy.from_probabilities(model, build_uniform_policy(problem))
    shape = np.shape(policy)
    if len(shape) != 2:
        raise InputError(f"a policy needs the shape {model.action_mask.shape}; got {shape}")
    time_count = max(1, shape[0] // len(model.action_mask))
    mask = np.tile(model.action_mask, (time_count, 1))
    return TabularPolicy.from_probabilities(model, validate_probabilities(mask, policy))


def _bound_moments(model: Model, policy: TabularPolicy) -> StatisticsWithBounds:
    if policy.time_count > 1 and model.problem.average:
        raise InputError("the average reward needs a policy that does not depend on the time")
    probabilities = policy.probabilities.reshape(-1, *model.action_mask.shape)
    bounds = bound_start_moments(model.problem, probabilities)
    if not np.isfinite(bounds).all():
        raise InputError(f"under this policy {describe_evaluation_failure(model.problem)}")
    return StatisticsWithBounds.from_bounds(*bounds)
