"""Construction of a `Simulator` from a user's JAX functions."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from annotated_types import Ge, Le
from jax.tree_util import Partial

from jaxrisk import rollout
from jaxrisk.core.cost_names import key_by_cost_name
from jaxrisk.core.errors import InputError, wrap_user_errors
from jaxrisk.core.ranges import Fraction
from jaxrisk.core.settings import validate_value
from jaxrisk.core.tracers import is_traced
from jaxrisk.core.types import ArrayTree, EnvNoise, EnvState, Numeric
from jaxrisk.envs.horizon import HorizonLength
from jaxrisk.envs.simulator import Dynamics, Simulator
from jaxrisk.envs.spaces import ActionSpace, Box, Choices
from jaxrisk.networks.custom import Module, convert_to_network
from jaxrisk.networks.inputs import FeatureLayout
from jaxrisk.networks.mlp import MLP
from jaxrisk.policies.neural import NetworkPolicy
from jaxrisk.problems.checks import check_episodes, check_simulator_repeatable

ActionCount = Annotated[int, Ge(1), Le(2**16)]

MAX_FEATURES = 2**15
STANDARDIZATION_STEPS = 4096
"""The length of the rollout from which the features' means and scales are estimated."""
MAX_STANDARDIZATION_VALUES = 2**24
"""Shortens that rollout if there are more than 4,096 features, to bound its memory."""


def simulator(
    reset: Callable[[jax.Array], EnvState],
    step: Callable[[EnvState, jax.Array, EnvNoise], tuple[ArrayTree, ...]],
    features: Callable[[EnvState], ArrayTree] | None = None,
    *,
    actions: int | ActionSpace,
    discount: float | None = None,
    horizon: int | None = None,
    noise: Callable[[jax.Array, int], EnvNoise] | None = None,
    network: Module = None,
    standardize: bool = True,
    time_limit: int | None = None,
) -> Simulator:
    """Build a problem from JAX functions.

    A state is any pytree of numbers and arrays, without random keys. The functions must be pure and
    traceable, and take a single state. Arguments that are bound with `jax.tree_util.Partial` are
    traced, so they can vary without recompilation.

    Args:
      reset: Maps a random key to an initial state.
      step: Maps `(state, action, key)` to `(next_state, reward, done)`. `next_state` has the
        structure and shapes of `state`, `reward` is a scalar, and `done` is a boolean scalar that
        ends the episode. An optional fourth value is a dict of scalar costs, or one cost, which is
        named "cost".
      features: Maps a state to a pytree of 1 to 32,768 numbers in total, such as a dict or an
        image, which learners observe. By default they observe the whole state.
      actions: The action space: a number of discrete actions, indexed from 0, a `Choices` or a
        `Box`.
      discount: The discount factor, in [0, 1]. The default is 1, which requires a horizon or
        episodes that terminate.
      horizon: The maximum number of steps in an episode. If it is set, learners observe the time.
      noise: Maps `(key, count)` to the randomness of `count` steps: a pytree whose leaves have a
        leading axis of length `count`. `step` then receives one entry instead of a key, which is
        faster.
      network: The default policy network, instead of a small `MLP`: a `Network`, or a Flax or
        Equinox module.
      standardize: Whether to shift and scale every feature by its mean and standard deviation over
        4,096 steps of random actions.
      time_limit: The number of steps after which `ppo` and `pathwise` truncate an episode. Unlike
        `horizon`, it does not end the return, and learners do not observe the time.

    Returns:
      A `Problem` whose observations are feature vectors.

    Raises:
      InputError: If an argument is out of range, or if the functions raise an exception, return
        outputs of the wrong shape or in the wrong order, give different constants when they are
        traced again, or give different results in 32 and 64 bits. With `standardize`, also if a
        reward or a feature is not finite.
    """
    build_simulator = functools.partial(
        build_unchecked_simulator, reset, step, features, noise, actions, discount, horizon, network
    )
    time_limit = validate_value("time_limit", HorizonLength | None, time_limit)
    problem = dataclasses.replace(build_simulator(), time_limit=time_limit)
    # The checks need concrete values. Under `jit`, even arithmetic on constants gives a tracer.
    is_under_jit = is_traced(jnp.zeros(()) + 0)
    if not (is_under_jit or is_traced(problem)):
        check_simulator_repeatable(problem)
        check_episodes(problem, build_simulator)
    return standardize_features(problem, *_run_random_policy(problem)) if standardize else problem


def build_unchecked_simulator(
    reset: Callable[[jax.Array], EnvState],
    step: Callable[[EnvState, jax.Array, EnvNoise], tuple[ArrayTree, ...]],
    features: Callable[[EnvState], ArrayTree] | None,
    noise: Callable[[jax.Array, int], EnvNoise] | None,
    actions: int | ActionSpace,
    discount: float | None,
    horizon: int | None,
    network: Module,
) -> Simulator:
    """Validate the arguments of `simulator` and build it, without running the functions."""
    dynamics = Dynamics(
        reset=_convert_to_partial(reset),
        step=_convert_to_partial(step),
        features=_convert_to_partial(features or _observe_full_state),
        noise=None if noise is None else _convert_to_partial(noise),
    )
    actions = _validate_actions(actions)
    discount = validate_value("discount", Fraction, 1.0 if discount is None else discount)
    horizon = None if horizon is None else validate_value("horizon", HorizonLength, horizon)
    state_spec, cost_names = _infer_step_spec(dynamics, actions)
    with wrap_user_errors("features"):
        layout = FeatureLayout.from_example(jax.eval_shape(dynamics.features, state_spec))
    feature_count = layout.size
    if not 1 <= feature_count <= MAX_FEATURES:
        raise InputError(
            f"features must return 1 to {MAX_FEATURES:,} numbers; got {feature_count:,} features"
        )
    return Simulator(
        dynamics,
        actions,
        discount,
        feature_offset=np.zeros(feature_count),
        feature_scale=np.ones(feature_count),
        dtypes=tuple(leaf.dtype for leaf in jax.tree.leaves(state_spec)),
        feature_layout=layout,
        network=None if network is None else convert_to_network(network),
        horizon=horizon,
        cost_names=cost_names,
    )


def _convert_to_partial(function: Callable[..., Any]) -> Partial:
    return function if isinstance(function, Partial) else Partial(function)


def _observe_full_state(state: EnvState) -> EnvState:
    return state


def _validate_actions(actions: int | ActionSpace) -> ActionSpace:
    if isinstance(actions, Box):
        with wrap_user_errors("actions"):
            low, high = np.broadcast_arrays(
                np.asarray(actions.low, float), np.asarray(actions.high, float)
            )
        if not (low < high).all():
            raise InputError(
                f"actions must be a Box with low below high; got low={low}, high={high}"
            )
        return Box(low, high)
    choices = actions if isinstance(actions, Choices) else Choices(actions)
    return Choices(validate_value("actions", ActionCount, choices.count), tuple(choices.shape))


def _infer_step_spec(dynamics: Dynamics, actions: ActionSpace) -> tuple[ArrayTree, tuple[str, ...]]:
    """Return a state's shapes and dtypes, promoted until `step` keeps them, and the cost names."""
    key_spec = jax.eval_shape(jax.random.key, 0)
    action_dtype = jnp.result_type(float) if isinstance(actions, Box) else jnp.int32
    action_spec = jax.ShapeDtypeStruct(actions.shape, action_dtype)
    with wrap_user_errors("reset"):
        state_spec = jax.eval_shape(dynamics.reset, key_spec)
    if any(jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) for leaf in jax.tree.leaves(state_spec)):
        raise InputError(
            "a state cannot hold a random key, but reset returned one; use the new key that step "
            "receives in every call"
        )
    with wrap_user_errors("noise"):
        noise_spec = jax.eval_shape(functools.partial(_sample_step_noise, dynamics), key_spec)
    while True:
        with wrap_user_errors("step"):
            outputs = jax.eval_shape(dynamics.step, state_spec, action_spec, noise_spec)
        _check_step_outputs(state_spec, outputs)
        promoted_spec = jax.tree.map(_promote_dtype, state_spec, outputs[0])
        if jax.tree.leaves(promoted_spec) == jax.tree.leaves(state_spec):
            return state_spec, _list_cost_names(*outputs[3:])
        state_spec = promoted_spec


def _sample_step_noise(dynamics: Dynamics, key: jax.Array) -> EnvNoise:
    """Sample the noise of a few steps, check its leading axis, and return one entry."""
    # An arbitrary small length.
    count = 3
    sample_noise = dynamics.noise or jax.random.split
    noise = sample_noise(key, count)
    if any(jnp.shape(leaf)[:1] != (count,) for leaf in jax.tree.leaves(noise)):
        raise InputError(
            "noise(key, count) must return arrays with a leading axis of length count; got shapes "
            f"{jax.tree.map(jnp.shape, noise)} for count={count}"
        )
    return jax.tree.map(lambda leaf: leaf[0], noise)


def _check_step_outputs(state_spec: ArrayTree, outputs: ArrayTree) -> None:
    """Raise `InputError` unless the abstract `outputs` start with (next_state, reward, done)."""
    is_tuple = isinstance(outputs, tuple | list) and len(outputs) in (3, 4)
    if not is_tuple or any(getattr(output, "size", 0) != 1 for output in outputs[1:3]):
        raise InputError(
            "step must return (next_state, reward, done) with a scalar reward and a scalar done, "
            f"and optionally a dict of costs; got shapes {jax.tree.map(jnp.shape, outputs)}"
        )
    next_state, reward, done, *_ = outputs
    if reward.dtype == bool and done.dtype != bool:
        raise InputError(
            f"step returned a boolean reward and a done of dtype {done.dtype}; return them in the "
            "order (next_state, reward, done)"
        )
    reset_shapes = str(jax.tree.map(jnp.shape, state_spec))
    step_shapes = str(jax.tree.map(jnp.shape, next_state))
    if reset_shapes != step_shapes:
        raise InputError(
            "reset and step must return states with the same pytree structure and shapes; reset "
            f"returned {reset_shapes}, step returned {step_shapes}"
        )


def _list_cost_names(costs: ArrayTree = None) -> tuple[str, ...]:
    """Return the names in the abstract fourth value of `step`, after checking its shapes."""
    by_name = key_by_cost_name(costs)
    if any(getattr(cost, "size", 0) != 1 for cost in by_name.values()):
        raise InputError(
            "the fourth value of step must be a dict of scalar costs; got shapes "
            f"{jax.tree.map(jnp.shape, costs)}"
        )
    return tuple(by_name)


def _promote_dtype(spec: jax.ShapeDtypeStruct, other: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(spec.shape, jnp.promote_types(spec.dtype, other.dtype))


def standardize_features(problem: Simulator, *samples: Numeric) -> Simulator:
    """Set `origin` and `unit` from the features, rewards and any costs under random actions."""
    features, rewards, *costs = (np.asarray(array, float) for array in samples)
    for name, values in (
        ("a reward", rewards),
        ("a feature", features),
        ("a cost", np.array(costs)),
    ):
        if not np.isfinite(values).all():
            raise InputError(
                f"under random actions the simulator returned {name} that is not finite: "
                f"{values[~np.isfinite(values)][0]}"
            )
    value_range = np.ptp(features, axis=0)
    constant_scale = np.maximum(abs(features[0]), 1)
    scale = np.where(value_range > 0, features.std(axis=0), constant_scale)
    # The unit is a power of two and the origin a multiple of a quarter unit, so that a machine with
    # different floating-point rounding builds the same problem. The lower bound of 1/8 of the range
    # keeps a feature with rare large values from becoming very large after scaling.
    unit = 2 ** np.round(np.log2(np.maximum(scale, value_range / 8)))
    origin = np.round(4 * features.mean(axis=0) / unit) * unit / 4
    return dataclasses.replace(problem, feature_offset=origin, feature_scale=unit)


@jax.jit
def _run_random_policy(problem: Simulator) -> tuple[jax.Array, ...]:
    """Return the features [steps, features], the rewards and each cost of one random rollout."""
    policy = NetworkPolicy(MLP(layers=0))
    step_count = min(
        STANDARDIZATION_STEPS, MAX_STANDARDIZATION_VALUES // len(problem.feature_scale)
    )
    restart_probability = rollout.compute_restart_probability(problem, 1.0, step_count)
    noise = rollout.draw_noise(problem, policy, jax.random.key(0), step_count, restart_probability)
    steps = rollout.collect_trajectory(
        problem, policy, policy.init(problem), noise.initial_state, noise, 0.0
    ).transitions
    return steps.state[:, : len(problem.feature_scale)], steps.reward, *jax.tree.leaves(steps.costs)
