"""The three-timescale primal-dual learner, of which every built-in algorithm is an instance."""

import dataclasses
import math
from operator import attrgetter
from typing import Annotated, Any, Self

import jax
import jax.numpy as jnp
from annotated_types import Gt
from jaxtyping import Array

from jaxrisk.algorithms.actor import Actor
from jaxrisk.algorithms.budgeting import (
    UNPLANNED_ITERATIONS,
    choose_rollout_lengths,
    choose_run_settings,
)
from jaxrisk.algorithms.learner import Info, Learner, RunSummary, ThresholdParams, count_iterations
from jaxrisk.algorithms.loop import PrimalDualLoop, has_lazy_updates
from jaxrisk.algorithms.multiplier import Multiplier, check_bounds_positive
from jaxrisk.algorithms.quantile_tracker import QuantileTracker
from jaxrisk.algorithms.state import State
from jaxrisk.algorithms.validation import Validation
from jaxrisk.backends.scan import RUNS_PER_CPU_LOOP
from jaxrisk.core.errors import InputError
from jaxrisk.core.schedules import check_timescales
from jaxrisk.core.settings import list_settings, replace_fields
from jaxrisk.core.struct import pytree_dataclass, static_field
from jaxrisk.core.tracers import is_traced
from jaxrisk.core.types import Params
from jaxrisk.envs.protocol import Problem, check_is_problem, has_discrete_observations
from jaxrisk.estimators.base import Estimator
from jaxrisk.estimators.exact import (
    count_equivalent_rollouts,
    estimate_gradient_seconds,
    estimate_solver_bytes,
)
from jaxrisk.networks.mlp import MLP
from jaxrisk.objectives import Objective
from jaxrisk.policies.gibbs import Gibbs
from jaxrisk.policies.neural import NetworkPolicy
from jaxrisk.policies.protocol import ParametricPolicy
from jaxrisk.policies.spec import PolicySpec

TAIL_MEMORY = 0.998
"""The default `actor.memory` for sampled gradients of a tail, in which few episodes fall."""


@pytree_dataclass
class DefaultPolicy(Gibbs):
    """The default of `Algorithm.policy`: tabular, and replaced by a network on a simulator."""


@pytree_dataclass
class Algorithm(Learner):
    """A three-timescale actor-critic: the critic is the fastest, and the multiplier the slowest.

    The functions in `jaxrisk.algorithms` build the standard combinations of these components.

    Attributes:
      risk: The objective.
      gradient: The estimator of the return's moments and their Jacobian.
      critic: The critic, of a type that the estimator accepts, or None if it needs none.
      policy: The parametric policy. By default it is tabular for discrete states, and a network
        for a simulator.
      actor: The update of the policy parameters.
      multiplier: The update of the Lagrange multipliers.
      threshold: The quantile tracker. `on` adds one if the objective augments the state.
      validation: The tests of candidate policies, and the choice of the result among them.
      planned_iterations: The length of the run, which times the warm-ups and the tests.
        `plan` sets it from the budget. If it is None, `init` and `step` assume 1,000.
    """

    risk: Objective
    gradient: Estimator
    critic: Any
    policy: Any = DefaultPolicy()
    actor: Actor = Actor()
    multiplier: Multiplier = Multiplier()
    threshold: QuantileTracker | None = None
    validation: Validation = Validation()
    planned_iterations: Annotated[int, Gt(0)] | None = static_field(default=None)

    supports_tail_objectives = True
    supports_costs = True

    @property
    def model_free(self) -> bool:
        return self.gradient.model_free

    @property
    def average(self) -> bool:
        return self.gradient.average

    def on(self, problem: Problem) -> Self:
        check_is_problem(problem)
        policy: ParametricPolicy = self.policy
        if isinstance(policy, DefaultPolicy) and not has_discrete_observations(problem):
            network = getattr(problem, "network", None)
            policy = NetworkPolicy(network or MLP(layers=self.gradient.default_hidden_layers))
        gradient, critic = self.gradient.on(problem, policy, self.critic)
        tracker = None
        if self.risk.augments_state:
            tracker = self.threshold or QuantileTracker()
            sources = problem, policy, critic
            if any(getattr(source, "features", None) is not None for source in sources):
                # Linear features have one row per state, so they cannot encode a surplus bin.
                tracker = dataclasses.replace(tracker, levels=1)
            if hasattr(gradient, "centre"):
                # The utility is already close to 0, and its scale changes during training.
                gradient = replace_fields(gradient, {"centre": False})
        return dataclasses.replace(
            self, gradient=gradient, critic=critic, policy=policy, threshold=tracker
        )

    def plan(self, problem: Problem, transitions: int) -> Self:
        """Choose the rollout lengths, the warm-ups and the timing of the tests, where unset.

        Args:
          problem: The problem to learn on.
          transitions: The maximum number of transitions that a run may simulate.
        """
        algorithm = self.on(problem)
        lengths = choose_rollout_lengths(
            algorithm, algorithm.gradient, algorithm.threshold, problem, transitions
        )
        algorithm = replace_fields(algorithm, lengths)
        return algorithm._fill_settings(problem, max(1, count_iterations(algorithm, transitions)))

    def init(self, problem: Problem, key: Array, params: Params = None) -> State:
        params_key, estimator_key, run_key = jax.random.split(key, 3)
        params, center = self._init_params(problem, params_key, params)
        return self._build_loop(problem).init(problem, params, center, estimator_key, run_key)

    def step(self, problem: Problem, state: State) -> tuple[State, Info]:
        """Simulate and update the critic, then update the policy and the multipliers."""
        return self._build_loop(problem).step(problem, state)

    def count_transitions(self, iterations: int) -> int:
        transitions = self.gradient.count_transitions(iterations)
        if self.risk.augments_state:
            transitions += (self.threshold or QuantileTracker()).step_count * (1 + iterations)
        return transitions

    def get_policy(
        self, problem: Problem, params: Params, threshold_params: ThresholdParams | None = None
    ) -> PolicySpec:
        if self.threshold is not None:
            # Without `threshold_params`, the augmented problem serves only for its shapes.
            threshold_params = threshold_params or ThresholdParams(0.0, 1.0)
            problem = self.threshold.augment_problem(self.risk, problem, threshold_params)
        return PolicySpec(problem, self.policy, params)

    def summarize(self, state: State, history: Info) -> RunSummary:
        return RunSummary(*state.result, state.multiplier, state.diverged)

    def validate(self) -> Self:
        """Check each setting's range, the order of the timescales and the projection's bounds."""
        algorithm = super().validate()
        if not is_traced(algorithm):
            algorithm._check_step_sizes()
            algorithm.actor.check_bounds()
        return algorithm

    def check(self, problem: Problem) -> None:
        super().check(problem)
        gradient = self.gradient
        if not isinstance(self.critic, gradient.critic_types):
            names = " or ".join(cls.__name__ for cls in gradient.critic_types)
            requirement = "critic=None" if names == "NoneType" else f"a critic of type {names}"
            raise InputError(
                f"{type(gradient).__name__} needs {requirement}; got {type(self.critic).__name__}"
            )
        check_bounds_positive(self.risk)
        if self.risk.has_cost_cvar:
            raise InputError(
                "this algorithm constrains only the mean of a cost; for its CVaR use ppo"
            )
        if self.risk.augments_state:
            if not gradient.model_free:
                raise InputError(
                    "exact gradients are available only for the mean and the variance; for a tail "
                    "risk use cvar-ac, or solve with the default algorithm"
                )
        elif not (gradient.has_variance_gradient or self.risk.is_variance_constrained_mean):
            raise InputError(
                f"the objective '{self.risk.name}' needs the gradient of the return's variance, "
                "but this algorithm estimates only that of the per-step reward's; use score"
            )
        gradient.check_problem(problem, self.count_params(problem))

    def estimate_run_bytes(self, problem: Any) -> int:
        observed_problem = self.get_policy(problem, None).problem
        is_discrete = has_discrete_observations(observed_problem)
        pair_count = math.prod(observed_problem.action_mask.shape) if is_discrete else 0
        estimator_bytes = self.gradient.estimate_run_bytes(pair_count, self.count_params(problem))
        model_bytes = 0 if self.model_free else estimate_solver_bytes(problem)
        return estimator_bytes + model_bytes + self._estimate_activation_bytes(problem)

    def estimate_iteration_seconds(self, problem: Any) -> float:
        if self.model_free:
            return super().estimate_iteration_seconds(problem)
        return estimate_gradient_seconds(problem)

    def count_parallel_rollouts(self, problem: Any) -> int:
        if self.model_free:
            return self.gradient.parallel_rollout_count
        return count_equivalent_rollouts(problem)

    def count_interleaved_runs(self, problem: Problem) -> int:
        interleaves = self.gradient.interleaves_runs and has_discrete_observations(problem)
        # A batch of runs would copy its tables in every iteration.
        is_lazy = has_lazy_updates(self, self.get_policy(problem, None).problem)
        return RUNS_PER_CPU_LOOP if interleaves and not is_lazy else 1

    def _fill_settings(self, problem: Problem, iterations: int) -> Self:
        """Resolve the settings that are None, for `planned_iterations` or else `iterations`."""
        defaults = self.gradient.suggest_settings(problem, self.policy, self.critic)
        defaults |= choose_run_settings(
            is_published=not self.multiplier.relative,
            has_tracker=self.threshold is not None,
            iterations=self.planned_iterations or iterations,
        )
        if self.threshold is not None:
            defaults.setdefault("actor.memory", TAIL_MEMORY)
            if "actor.reach_growth" in defaults and not has_discrete_observations(problem):
                # The tracker's rollouts halve the number of iterations that a budget buys.
                defaults["actor.reach_growth"] *= 2
        unset_names = [name for name in defaults if attrgetter(name)(self) is None]
        return replace_fields(self, {name: defaults[name] for name in unset_names})

    def _build_loop(self, problem: Problem) -> PrimalDualLoop:
        algorithm = self._fill_settings(problem, UNPLANNED_ITERATIONS)
        return PrimalDualLoop._make(attrgetter(*PrimalDualLoop._fields)(algorithm))

    def _init_params(self, problem: Problem, key: Array, params: Params) -> tuple[Params, Params]:
        """Return the initial parameters, and the center of the box that they are projected onto."""
        actor = self.actor
        is_network = isinstance(self.policy, NetworkPolicy)
        observed_problem = self.get_policy(problem, None).problem
        if params is None:
            params = actor.sample_initial_params(self.policy.init(observed_problem), key)
            if not is_network:
                return params, None
            center = self.policy.sample_params(observed_problem, jax.random.fold_in(key, 1))
            return params + center, center

        def make_finite(_: jax.ShapeDtypeStruct, leaf: Any) -> Array:
            # A solution gives the logit −∞ to an unused action, which would make the average NaN.
            leaf = jnp.asarray(leaf, float)
            return jnp.nan_to_num(leaf, nan=jnp.nan, neginf=actor.lower, posinf=actor.upper)

        self.check_params(problem, params)
        params = jax.tree.map(make_finite, self.describe_params(problem), params)
        return params, params - jnp.clip(params, actor.lower, actor.upper) if is_network else None

    def _check_step_sizes(self) -> None:
        slow_steps = {"actor.step": self.actor.step, "multiplier.step": self.multiplier.step}
        fast_steps = dict(self.gradient.fast_schedules)
        if self.critic is not None:
            fast_steps["critic.step"] = self.critic.step
        for name, schedule in fast_steps.items():
            check_timescales({name: schedule} | slow_steps)
        check_timescales(slow_steps)
        # Every other step moves an average toward a sample, and would overshoot if it exceeded 1.
        for name, value, _, _ in list_settings(self):
            is_slow = name.removesuffix(".scale") in slow_steps
            if name.endswith("step.scale") and not is_slow and value > 1:
                raise InputError(f"{name} must be at most 1; got {value:g}")
