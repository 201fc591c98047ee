"""Converts the parameters that a run learned into a standalone policy."""

from collections.abc import Sequence

import jax
import numpy as np

from jaxrisk.algorithms.learner import Learner, ThresholdParams, unflatten_params
from jaxrisk.core.errors import InputError
from jaxrisk.core.types import Params
from jaxrisk.envs.model import Model
from jaxrisk.envs.protocol import Problem
from jaxrisk.evaluation.conversion import build_trained_policy
from jaxrisk.policies.normalized import MIN_INPUT_VARIANCE, NormalizedParams
from jaxrisk.policies.trained import TrainedPolicy


def policy_of(
    algorithm: Learner,
    model: Model | Problem,
    params: Params,
    aim: Sequence[float] | None = None,
) -> TrainedPolicy:
    """Return the trained policy of one run, which can be called, evaluated and saved.

    Args:
      algorithm: The algorithm that the run used.
      model: The model or problem that it was trained on.
      params: The run's `state.params`, without a batch axis, or its vector in a sweep's `policy`.
      aim: The run's `state.aim`: the pair (threshold, spread) if the policy observes the
        accumulated return, and otherwise None. A risk-neutral policy does not need it.

    Returns:
      A `TabularPolicy`, an `AdaptivePolicy` or, for a simulator, a `TrainedNetworkPolicy`.

    Raises:
      InputError: If `params` has the wrong shape, or `aim` is missing or superfluous.
    """
    model = Model.from_problem(model)
    algorithm = algorithm.on(model.problem)
    template = algorithm.describe_params(model.problem)
    is_vector = isinstance(params, np.ndarray) and params.ndim == 1
    if (
        is_vector
        and not hasattr(template, "shape")
        and params.size >= algorithm.count_params(model.problem)
    ):
        params = unflatten_params(template, params)
    algorithm.check_params(model.problem, params)
    params = jax.tree.map(lambda _, leaf: np.asarray(leaf), template, params)
    threshold_params = None if aim is None else ThresholdParams(*map(float, aim))
    spec = algorithm.get_policy(model.problem, params, threshold_params)
    observes_return = spec.problem is not model.problem
    if observes_return and aim is None and not _has_constant_return_input(params):
        raise InputError("this policy observes the accumulated return, so pass aim=state.aim")
    if aim is not None and not (observes_return or algorithm.risk.has_only_cost_risk):
        raise InputError(f"this policy has no threshold, so aim must be None; got {aim}")
    return build_trained_policy(model, spec)


def _has_constant_return_input(params: Params) -> bool:
    """Return whether a run was risk-neutral, so that the input for the return was always 0."""
    is_normalized = isinstance(params, NormalizedParams)
    return is_normalized and bool(params.inputs.variance[-1] < MIN_INPUT_VARIANCE)
