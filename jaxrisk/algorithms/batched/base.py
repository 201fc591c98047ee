"""What `ppo` and `pathwise` share: the policy, the schedules, the multipliers and the state."""

import abc
import dataclasses
import math
from typing import Annotated, Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from annotated_types import Ge, Le
from jaxtyping import Array, ArrayLike

from jaxrisk.algorithms.batched.utility import (
    ReturnBuffer,
    Utility,
    anneal_objective,
    build_utilities,
    compute_statistics,
)
from jaxrisk.algorithms.batched.visits import VisitStatistics
from jaxrisk.algorithms.learner import Info, Learner, RunSummary, ThresholdParams, count_iterations
from jaxrisk.algorithms.multiplier import Multiplier, check_bounds_positive
from jaxrisk.core.errors import InputError
from jaxrisk.core.precision import is_finite
from jaxrisk.core.ranges import Finite, Fraction, NonNegative, Positive
from jaxrisk.core.schedules import Schedule
from jaxrisk.core.struct import pytree_dataclass, static_field
from jaxrisk.core.types import ArrayTree, Numeric, Params
from jaxrisk.envs.protocol import (
    Problem,
    check_is_problem,
    get_observation_size,
    has_discrete_observations,
)
from jaxrisk.envs.return_augmentation import ReturnAugmentedEnv
from jaxrisk.networks.custom import Network
from jaxrisk.objectives import Objective, Statistics, VarianceLimit
from jaxrisk.objectives.statistics import get_namespace
from jaxrisk.policies.gibbs import Gibbs
from jaxrisk.policies.normalized import NormalizedPolicy
from jaxrisk.policies.spec import PolicySpec
from jaxrisk.rollout import RolloutLength

EnvCount = Annotated[int, Ge(1), Le(2**20)]

UNPLANNED_TRANSITIONS = 4_000_000
"""The budget that `init` and `step` assume if `plan` has not been called."""
RETURN_LEVELS = 31
"""The number of bins in which a tabular policy observes the accumulated return."""
SPREAD_FACTOR = 2.0
"""The unit of the observed surplus in root mean squares, which keeps its feature nearly linear."""
HALF_LIFE_FRACTION = 0.004
"""The half-life of a past return's weight in the statistics, as a fraction of the run."""
MULTIPLIER_ITERATIONS = 500
"""A longer run scales the multiplier's iteration index to this length."""
ADAM_MEMORY = 0.99
"""The decay rate of Adam's second moment, `b2` in Optax."""
FINAL_RATE_FRACTION = 0.01
"""The learning rate at the end of a run, as a fraction of the initial one."""
RESULT_FIELDS = "params", "multiplier", "moments", "surplus"
"""The fields of `BatchedState` that keep their last finite values if a run diverges."""


class BatchedState(NamedTuple):
    """The state of a run of `ppo` or `pathwise` between iterations.

    Attributes:
      params: The policy's parameters.
      optimizer_state: The state of the policy's optimizer.
      multiplier: The Lagrange multipliers, shape `risk.multiplier_unit.shape`.
      returns: The returns of recent episodes.
      noiseless_returns: Those of episodes without action noise, or None if there are none.
      moments: The statistics of the noiseless returns if there are any, and otherwise of `returns`.
      surplus: The running threshold and unit that normalize the accumulated return, or None if the
        policy does not observe it.
      is_risk_neutral: Whether the run maximizes the mean alone.
      estimator: The state of the learner's gradient estimator, such as PPO's critic.
      diverged: Whether a value became NaN or infinite. The run then keeps its last finite policy.
      iteration: The number of completed iterations.
      key: The run's PRNG key, which is never split: each iteration folds in its index.
    """

    params: Params
    optimizer_state: optax.OptState
    multiplier: Array
    returns: ReturnBuffer
    noiseless_returns: ReturnBuffer | None
    moments: Statistics
    surplus: ThresholdParams | None
    is_risk_neutral: Array
    estimator: ArrayTree
    diverged: Array
    iteration: Array
    key: Array

    @property
    def aim(self) -> ThresholdParams | None:
        """`surplus`, with an infinite unit for a risk-neutral policy, which ignores the return."""
        if self.surplus is None:
            return None
        where = get_namespace(self.surplus).where
        return self.surplus._replace(spread=where(self.is_risk_neutral, math.inf, self.surplus[1]))


@pytree_dataclass
class BatchedLearner(Learner):
    """The base class of learners that step many environments in parallel in every run.

    They maximize the expected utility that has the gradient of the objective's Lagrangian. The
    utility follows from the returns of recent episodes, which also give the constraint violations.
    Every schedule spans `planned_iterations`. `plan` chooses the settings that are None.

    Attributes:
      risk: The objective.
      policy: For a simulator, a `NormalizedPolicy` or the network to wrap in one. By default that
        is the simulator's `network`, or else `MLP(2, 32)`. For discrete states it is `Gibbs`.
      multiplier: The update of the Lagrange multipliers.
      env_count: The number of parallel environments.
      rollout_length: The number of steps of every environment per iteration.
      planned_iterations: The length of the run.
      learning_rate: Adam's initial step size, in units of the network's `scale`. It falls to 1%
        along a cosine.
      max_gradient_norm: Gradients are clipped to this norm.
      optimizer: "adam", or an Optax optimizer that replaces the clipping and `learning_rate`.
      noise: The initial factor on the action noise. For a `Box` it is a standard deviation in units
        of half the range, and for `Choices` it is the softmax temperature.
      final_noise: The factor at the end of the run. The factor changes geometrically.
      warm_up: The fraction of the run over which the objective moves from the mean to `risk`. Most
        of the move comes in the first third of that time.
      risk_weight: The weight of `risk` after the warm-up. The rest is on the mean, so 0 trains the
        risk-neutral baseline without recompiling.
      margin: The relative amount by which the run aims inside every bound.
      memory: The number of recent returns that are kept.
      observes_return: Whether the policy observes the accumulated return. By default it does under
        a tail objective, and under one of the moments unless it is a table or has a flat `Network`.
        It does not if only costs are constrained.
    """

    risk: Objective = dataclasses.field(default_factory=VarianceLimit)
    policy: Any = None
    multiplier: Multiplier = Multiplier(Schedule(0.1, exponent=0.8, delay=150.0), penalty=2.0)
    env_count: EnvCount | None = static_field(default=None)
    rollout_length: RolloutLength | None = static_field(default=None)
    planned_iterations: Positive | None = None
    learning_rate: Positive | None = None
    max_gradient_norm: Positive = 1.0
    optimizer: Literal["adam"] | optax.GradientTransformation = static_field(default="adam")
    noise: NonNegative | None = None
    final_noise: NonNegative | None = None
    warm_up: Fraction = 0.5
    risk_weight: Fraction = 1.0
    margin: Finite = 0.05
    memory: Annotated[int, Ge(2), Le(2**20)] = static_field(default=4096)
    observes_return: bool | None = static_field(default=None)

    supports_tail_objectives = True
    supports_costs = True

    @property
    def unused_fields(self) -> tuple[str, ...]:
        """The fields that have no effect with these components, and so are not settings."""
        names = () if isinstance(self.optimizer, str) else ("learning_rate", "max_gradient_norm")
        return (
            (*names, "noise", "final_noise", "critic") if isinstance(self.policy, Gibbs) else names
        )

    @abc.abstractmethod
    def _suggest_settings(self, problem: Problem, transitions: int) -> dict[str, Any]:
        """Return a default for every setting that may be None, except `planned_iterations`."""

    @abc.abstractmethod
    def _init_estimator(self, problem: Problem, key: Array) -> ArrayTree:
        """Return the initial `BatchedState.estimator`, for `problem` as the policy observes it."""

    @abc.abstractmethod
    def _improve_policy(
        self, problem: Problem, state: BatchedState, key: Array
    ) -> tuple[BatchedState, VisitStatistics]:
        """Simulate `problem` as the policy observes it, call `_track_returns`, and update."""

    def on(self, problem: Problem) -> Self:
        check_is_problem(problem)
        policy = self.policy
        if policy is None and has_discrete_observations(problem):
            policy = Gibbs()
        elif policy is None:
            policy = NormalizedPolicy(getattr(problem, "network", None) or NormalizedPolicy.network)
        elif not hasattr(policy, "build_sampler"):
            policy = NormalizedPolicy(policy)
        observes_return = self.observes_return
        if observes_return is None:
            network = getattr(policy, "network", None)
            # A user's network for a flat vector may have a fixed input size.
            is_fixed = network is None or (isinstance(network, Network) and not network.structured)
            observes_return = self.risk.augments_state or not is_fixed
            observes_return &= not self.risk.has_only_cost_risk
        return dataclasses.replace(self, policy=policy, observes_return=observes_return)

    def plan(self, problem: Problem, transitions: int) -> Self:
        """Choose the batch's shape, the action noise and the length of the schedules, where unset.

        Args:
          problem: The problem to learn on.
          transitions: The maximum number of transitions that a run may simulate.
        """
        learner = self.on(problem)
        defaults = learner._suggest_settings(problem, transitions)
        unset = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        learner = dataclasses.replace(learner, **unset)
        if self.planned_iterations is not None:
            return learner
        iterations = max(1, count_iterations(learner, transitions))
        return dataclasses.replace(learner, planned_iterations=float(iterations))

    def check(self, problem: Problem) -> None:
        super().check(problem)
        if problem.average:
            raise InputError(
                f"{type(self).__name__} needs a discount or a horizon; for average=True use rs-ac"
            )
        if not isinstance(self.policy, Gibbs | NormalizedPolicy):
            raise InputError(
                f"the policy of {type(self).__name__} must be a network, a NormalizedPolicy, or "
                f"Gibbs for discrete states; got {type(self.policy).__name__}"
            )
        if (self.multiplier.warm_up, self.multiplier.smoothing) != (None, None):
            raise InputError(
                f"{type(self).__name__} uses warm_up and memory in place of multiplier.warm_up "
                "and multiplier.smoothing; leave those two unset"
            )
        check_bounds_positive(self.risk)

    def init(self, problem: Problem, key: Array, params: Params = None) -> BatchedState:
        learner = self.plan(problem, UNPLANNED_TRANSITIONS)
        params_key, estimator_key, run_key = jax.random.split(key, 3)
        surplus = ThresholdParams(jnp.zeros(()), jnp.ones(())) if learner.observes_return else None
        observed_problem = learner.get_policy(problem, None, surplus).problem
        if params is None:
            params = learner.sample_params(problem, params_key)
        else:
            learner.check_params(problem, params)
        params = jax.tree.map(lambda leaf: jnp.asarray(leaf, float), params)
        returns = ReturnBuffer.create(learner._signal_count, learner.memory)
        return BatchedState(
            params=learner._set_noise(params, 0.0),
            optimizer_state=learner._build_optimizer().init(learner._get_weights(params)),
            multiplier=learner.multiplier.init(learner.risk),
            returns=returns,
            noiseless_returns=returns if learner._count_noiseless_envs() else None,
            moments=optax.tree.zeros_like(
                jax.eval_shape(compute_statistics, learner.risk, *returns.list_distributions(1))
            ),
            surplus=surplus,
            is_risk_neutral=learner._is_risk_neutral(),
            estimator=learner._init_estimator(observed_problem, estimator_key),
            diverged=jnp.bool(False),
            iteration=jnp.int32(0),
            key=run_key,
        )

    def step(self, problem: Problem, state: BatchedState) -> tuple[BatchedState, Info]:
        """Simulate every environment, and update the policy, multipliers and normalizers."""
        learner = self.plan(problem, UNPLANNED_TRANSITIONS)
        observed_problem = learner.get_policy(problem, None, state.aim).problem
        key = jax.random.fold_in(state.key, state.iteration)
        updated, visits = learner._improve_policy(observed_problem, state, key)
        updated = learner._update_normalizers(updated, visits)
        progress = learner._get_progress(state.iteration + 1)
        updated = updated._replace(params=learner._set_noise(updated.params, progress))
        results = [getattr(updated, name) for name in RESULT_FIELDS]
        diverged = state.diverged | ~is_finite(results)
        # The other fields cannot affect a result once these are frozen.
        kept = optax.tree.where(diverged, [getattr(state, name) for name in RESULT_FIELDS], results)
        state = updated._replace(
            **dict(zip(RESULT_FIELDS, kept, strict=True)),
            diverged=diverged,
            iteration=state.iteration + 1,
        )
        return state, Info(state.moments.mean, state.moments.variance, state.multiplier.sum())

    def count_transitions(self, iterations: int) -> int:
        # Before `plan`, the sizes of a typical run stand in for those that are unset.
        env_count = (self.env_count or 256) + self._count_noiseless_envs()
        return iterations * env_count * (self.rollout_length or 32)

    def get_policy(
        self, problem: Problem, params: Params, threshold_params: ThresholdParams | None = None
    ) -> PolicySpec:
        if self.observes_return:
            threshold, spread = threshold_params or ThresholdParams(0.0, math.inf)
            sources = problem, self.policy
            has_features = any(getattr(source, "features", None) is not None for source in sources)
            levels = 1 if has_features else RETURN_LEVELS
            problem = ReturnAugmentedEnv(problem, threshold, spread, levels)
        return PolicySpec(problem, self.policy, params)

    def sample_params(self, problem: Problem, key: Array) -> Params:
        """Return the policy's initial parameters for the PRNG key `key`."""
        observed_problem = self.get_policy(problem, None).problem
        if isinstance(self.policy, Gibbs):
            return self.policy.init(observed_problem)
        return self.policy.init(observed_problem, key)

    def remove_noise(self, params: Params) -> Params:
        if isinstance(self.policy, Gibbs):
            return None
        return params._replace(noise=0 * params.noise) if params.noise > 0 else None

    def summarize(self, state: BatchedState, history: Info) -> RunSummary:
        return RunSummary(state.params, state.aim, state.moments, state.multiplier, state.diverged)

    def estimate_run_bytes(self, problem: Problem) -> int:
        observed_problem = self.get_policy(problem, None).problem
        # A rough allowance of 32 bytes for every input and hidden unit of every stored step.
        width = get_observation_size(observed_problem) + math.isqrt(self.count_params(problem))
        return (
            128 * self.count_params(problem)
            + 32 * width * self._count_stored_steps() * self._signal_count
        )

    def count_parallel_rollouts(self, problem: Problem) -> int:
        return self.env_count or 1

    @property
    def _signal_count(self) -> int:
        return 1 + len(self.risk.cost_constraints)

    def _count_noiseless_envs(self) -> int:
        """Return the number of additional environments that fill `noiseless_returns`."""
        return 0

    def _count_stored_steps(self) -> int:
        return self.count_transitions(1)

    def _is_risk_neutral(self) -> Array:
        is_neutral = jnp.asarray(self.risk_weight == 0)
        if self.risk.is_variance_constrained_mean:
            is_neutral |= (self.risk.multiplier_unit == 0) & (self.multiplier.initial == 0)
        return is_neutral

    def _get_progress(self, iteration: ArrayLike) -> Array:
        assert self.planned_iterations is not None
        return jnp.minimum(iteration / self.planned_iterations, 1)

    def _get_rate_fraction(self, iteration: ArrayLike) -> Array:
        return optax.cosine_decay_schedule(1, 1, FINAL_RATE_FRACTION)(self._get_progress(iteration))

    def _set_noise(self, params: Params, progress: ArrayLike) -> Params:
        if isinstance(self.policy, Gibbs):
            return params
        noise: Numeric = self.noise
        final_noise: Numeric = self.final_noise
        # The cube keeps the noise high while the learning rate is.
        exponent = jnp.asarray(progress, float) ** 3
        return params._replace(noise=noise ** (1 - exponent) * final_noise**exponent)

    def _get_weights(self, params: Params) -> ArrayTree:
        """Return the part of `params` that gradients train."""
        return params if isinstance(self.policy, Gibbs) else params.network

    def _replace_weights(self, params: Params, weights: ArrayTree) -> Params:
        return weights if isinstance(self.policy, Gibbs) else params._replace(network=weights)

    def _build_optimizer(self) -> optax.GradientTransformation:
        if not isinstance(self.optimizer, str):
            return self.optimizer
        clip = optax.clip_by_global_norm(self.max_gradient_norm)
        # Adding epsilon under the root keeps the update differentiable at a gradient of 0.
        return optax.flatten(
            optax.chain(clip, optax.scale_by_adam(b2=ADAM_MEMORY, eps=0.0, eps_root=1e-16))
        )

    def _descend(
        self,
        component: Any,
        weights: ArrayTree,
        optimizer_state: optax.OptState,
        gradient: ArrayTree,
        iteration: Array,
    ) -> tuple[ArrayTree, optax.OptState]:
        """Take an optimizer step on the `weights` of `component`, a policy or a critic."""
        updates, optimizer_state = self._build_optimizer().update(
            gradient, optimizer_state, weights
        )
        step_size: ArrayLike = 1.0
        if isinstance(self.optimizer, str):
            assert self.learning_rate is not None
            scale = 1.0 if isinstance(self.policy, Gibbs) else component.network.scale
            step_size = -scale * self.learning_rate * self._get_rate_fraction(iteration)
        return optax.tree.add_scale(weights, step_size, updates), optimizer_state

    def _track_returns(
        self, state: BatchedState, returns: Array, is_complete: Array
    ) -> tuple[BatchedState, list[Utility]]:
        """Record `returns` [signals, episodes], update the multipliers, and build utilities."""
        assert self.planned_iterations is not None
        buffer = state.returns.add(returns, is_complete, state.iteration)
        half_life = jnp.maximum(1, HALF_LIFE_FRACTION * self.planned_iterations)
        measured = buffer if state.noiseless_returns is None else state.noiseless_returns
        statistics = compute_statistics(self.risk, *measured.list_distributions(half_life))
        progress = self._get_progress(state.iteration + 1)
        remaining_warm_up = 1 - progress / jnp.maximum(self.warm_up, progress)
        ramp = jnp.where(buffer.is_empty | measured.is_empty, 0, 1 - remaining_warm_up**4)
        age = state.iteration * jnp.minimum(1, MULTIPLIER_ITERATIONS / self.planned_iterations)
        excess = ramp**2 * self.multiplier.excess(self.risk, statistics, age, self.margin)
        effective_multiplier = self.multiplier.price(state.multiplier, excess)
        objective, risk_weight = anneal_objective(self.risk, ramp)
        utilities = build_utilities(
            objective,
            buffer.list_distributions(half_life),
            statistics,
            effective_multiplier,
            self.risk_weight * risk_weight,
        )
        multiplier = self.multiplier.update(self.risk, state.multiplier, excess, age)
        return state._replace(multiplier=multiplier, returns=buffer, moments=statistics), utilities

    def _update_normalizers(self, state: BatchedState, visits: VisitStatistics) -> BatchedState:
        """Average with weights that grow linearly, and that freeze along with the learning rate."""
        step_size = self._get_rate_fraction(state.iteration) * 2 / (state.iteration + 2)
        if visits.inputs is not None:
            inputs = state.params.inputs.update(visits.inputs, step_size)
            state = state._replace(params=state.params._replace(inputs=inputs))
        if state.surplus is None:
            return state
        spread = SPREAD_FACTOR * jnp.sqrt(visits.squared_surplus + 1e-24)
        surplus = ThresholdParams(state.moments.mean, spread)
        return state._replace(surplus=optax.incremental_update(surplus, state.surplus, step_size))
