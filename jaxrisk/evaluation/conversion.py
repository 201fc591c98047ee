"""Converts between a `PolicySpec`, which rollouts simulate, and a `TrainedPolicy`."""

import dataclasses
from typing import Any, cast

import jax
import numpy as np

from jaxrisk.core.errors import InputError
from jaxrisk.core.precision import call_in_float64
from jaxrisk.core.types import Params
from jaxrisk.envs.discounting import compute_effective_horizon
from jaxrisk.envs.model import Model
from jaxrisk.envs.protocol import Problem, has_discrete_observations
from jaxrisk.envs.return_augmentation import MIN_DISCOUNT_WEIGHT, ReturnAugmentedEnv
from jaxrisk.envs.simulator import Simulator
from jaxrisk.evaluation.policy_caller import PolicyCaller, build_calling_spec
from jaxrisk.evaluation.policy_indexed_env import build_lookup_policy_spec
from jaxrisk.policies.adaptive import AdaptivePolicy
from jaxrisk.policies.lookup import LookupPolicy
from jaxrisk.policies.neural import NetworkPolicy
from jaxrisk.policies.spec import PolicySpec
from jaxrisk.policies.tabular import TabularPolicy
from jaxrisk.policies.trained import TrainedPolicy
from jaxrisk.policies.trained_network import TrainedNetworkPolicy
from jaxrisk.rollout import MAX_EPISODE_STEPS


def build_trained_policy(model: Model, spec: PolicySpec) -> TrainedPolicy:
    """Return the standalone policy for `model` that acts as `spec` does."""
    problem = spec.problem
    if isinstance(spec.policy, PolicyCaller):
        return spec.params
    if not has_discrete_observations(problem):
        simulator = cast(Simulator | ReturnAugmentedEnv, problem)
        return TrainedNetworkPolicy(simulator, cast(NetworkPolicy, spec.policy), spec.params)
    probabilities = compute_probabilities(spec)
    if not np.isfinite(probabilities).all():
        raise InputError("params gives action probabilities that are not finite")
    if (
        isinstance(problem, ReturnAugmentedEnv)
        and problem is not model.problem
        and problem.levels > 1
    ):
        return _build_adaptive_policy(model, problem, probabilities)
    return TabularPolicy.from_probabilities(model, probabilities)


def build_policy_spec(model: Model, policy: TrainedPolicy) -> PolicySpec:
    """Return the `PolicySpec` with which rollouts can simulate `policy` on `model`."""
    problem = model.problem
    if isinstance(policy, LookupPolicy):
        return build_lookup_policy_spec(problem, policy)
    if not isinstance(policy, TrainedNetworkPolicy):
        return build_calling_spec(problem, policy)
    if policy.problem is not problem:
        # Combine this model's dynamics with the normalization that the policy was trained with.
        simulator = policy.simulator
        problem = dataclasses.replace(
            problem, feature_offset=simulator.feature_offset, feature_scale=simulator.feature_scale
        )
        if policy.problem is not simulator:
            problem = dataclasses.replace(policy.problem, problem=problem)
    return PolicySpec(problem, cast(Any, policy.parametric_policy), policy.params)


def compute_probabilities(spec: PolicySpec) -> np.ndarray:
    """Return the float64 action probabilities of `spec`, shape [observations, actions]."""
    params = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), spec.params)
    return call_in_float64(_compute_probabilities, spec.policy, params, spec.problem)


@jax.jit
def _compute_probabilities(policy: Any, params: Params, problem: Problem) -> jax.Array:
    return policy.compute_probabilities(params, problem)


def _build_adaptive_policy(
    model: Model, problem: ReturnAugmentedEnv, probabilities: np.ndarray
) -> AdaptivePolicy:
    """Tabulate, for each time step, how `problem` maps the accumulated return to a level."""
    state_count = len(model.labels.states)
    discount = float(problem.discount)
    step_count = problem.horizon or 1
    if discount < 1 and not problem.horizon:
        effective_horizon = compute_effective_horizon(problem, MIN_DISCOUNT_WEIGHT)
        step_count = int(min(1 + effective_horizon, MAX_EPISODE_STEPS))
    time = np.arange(step_count)
    discount_weight = np.maximum(discount**time, MIN_DISCOUNT_WEIGHT)
    # Under a horizon, time · state_count is the index of the first state at that time.
    remaining_fraction = jax.device_get(problem.problem.remaining(time * state_count))
    rows = np.arange(len(probabilities), dtype=np.uint32)
    return AdaptivePolicy(
        mixture_weights=np.ones(1),
        thresholds=np.array([problem.threshold]),
        row_indices=rows.reshape(1, -1, state_count, problem.levels),
        probabilities=probabilities,
        discounted_values=(discount_weight * remaining_fraction * problem.threshold)[:, None],
        scale=discount_weight * problem.spread,
        surplus_edges=problem.compute_level_edges(),
        labels=model.labels.to_tuples(),
    )
