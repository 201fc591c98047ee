"""Problems from Gymnasium environments."""

import copy
import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxrisk.core.cost_names import normalize_cost_name
from jaxrisk.core.errors import InputError, wrap_user_errors
from jaxrisk.core.ranges import Fraction
from jaxrisk.core.types import ArrayTree
from jaxrisk.envs.host import HostOutcome, HostSimulator
from jaxrisk.envs.model import Model
from jaxrisk.envs.simulator import compute_feature_vector
from jaxrisk.networks.custom import Module
from jaxrisk.problems.from_functions import build_unchecked_simulator, standardize_features
from jaxrisk.problems.gym_table import build_table_model, has_table

TRIAL_ENV_COUNT = 4
TRIAL_TRANSITIONS = 4096
MAX_TRIAL_VALUES = 2**24
"""The random trial, which standardizes the features and finds the costs, is shorter for images."""


def from_gymnasium(
    environment: Any,
    *,
    discount: float | None = None,
    horizon: int | None = None,
    costs: Sequence[str] = (),
    network: Module = None,
    **arguments: Any,
) -> HostSimulator:
    """Build a problem from a Gymnasium environment, for `ppo`, `solve` and evaluation.

    Args:
      environment: A registered id, an `Env`, a function that returns a new `Env`, or a vector
        environment. An instance is copied, and is never stepped itself.
      discount: The discount factor. Below 1, learners bootstrap where an episode is truncated.
        By default it is 1, and the return is the episode's total reward.
      horizon: The number of steps that ends the return, which learners then observe. Without a
        discount, the default is the environment's `max_episode_steps`.
      costs: The names of costs that `info` holds too rarely for 4,096 random steps to find them.
      network: The default policy network, as for `simulator`.
      **arguments: For an id, the keyword arguments of `gymnasium.make`.

    Returns:
      A problem whose states are the observations. Its costs are the entries `cost` and `cost_NAME`
      of `info`, and those of a dict `info["costs"]`.

    Raises:
      InputError: If Gymnasium is not installed, the environment fails or has an unsupported space,
        or an argument is out of range.
    """
    gymnasium = _import_gymnasium()
    from jaxrisk.problems import gym_sessions, gym_spaces

    name = f"gym/{environment}" if isinstance(environment, str) else "the Gymnasium environment"
    if arguments and not isinstance(environment, str):
        raise InputError(
            f"only a registered id takes keyword arguments; got {', '.join(arguments)}"
        )
    with wrap_user_errors(name):
        make_vector_env = _build_vector_factory(gymnasium, environment, arguments)
        trial = gym_sessions.VectorStepper(make_vector_env(TRIAL_ENV_COUNT), cost_names=())
        env = trial.env
        actions, convert_actions = gym_spaces.convert_action_space(env.single_action_space)
        features = functools.partial(gym_spaces.encode_observation, env.single_observation_space)
        jax.eval_shape(features, env.single_observation_space.sample())  # Checks the space.
        observations, rewards = _run_trial(trial)
        env.close()
    cost_names = sorted({*map(normalize_cost_name, costs), *trial.observed_cost_names})
    if horizon is None and discount in (None, 1):
        horizon = _get_step_limit(env)
    template = jax.tree.map(lambda leaf: np.zeros_like(leaf[0]), observations)
    problem = build_unchecked_simulator(
        functools.partial(_build_placeholder_state, template),
        _return_outcome,
        Partial(features),
        functools.partial(_build_placeholder_outcomes, template, cost_names),
        actions,
        discount,
        horizon,
        network,
    )
    vectors = jax.jit(jax.vmap(compute_feature_vector, (None, 0)))(problem.dynamics, observations)
    problem = standardize_features(problem, vectors, rewards)
    sessions = gym_sessions.GymSessions(name, make_vector_env, convert_actions, cost_names)
    problem = dataclasses.replace(problem, time_limit=_get_step_limit(env))
    return HostSimulator(**vars(problem), sessions=sessions)


def load_gym(
    name: str, /, discount: Fraction | None = None, **arguments: Any
) -> Model | HostSimulator:
    """Build `gym/NAME`: as a table if it exposes its transitions, and otherwise as a simulator."""
    with wrap_user_errors(f"gym/{name}"):
        environment = _make_quietly(_import_gymnasium(), name, arguments)
        if has_table(environment):
            return build_table_model(name, environment, discount)
        environment.close()
    return from_gymnasium(name, discount=discount, **arguments)


def is_gymnasium_env(value: object) -> bool:
    """Return whether `value` looks like a Gymnasium environment, without importing Gymnasium."""
    return all(hasattr(value, name) for name in ("observation_space", "unwrapped", "reset"))


def _import_gymnasium() -> ModuleType:
    try:
        import gymnasium
    except ImportError:
        raise InputError("this needs Gymnasium: pip install 'jaxrisk[gym]'") from None
    return gymnasium


def _make_quietly(gymnasium: ModuleType, name: str, arguments: dict[str, Any]) -> Any:
    with warnings.catch_warnings(action="ignore"):  # It warns about an id without a version.
        return gymnasium.make(name, **{"disable_env_checker": True} | arguments)


def _build_vector_factory(
    gymnasium: ModuleType, environment: Any, arguments: dict[str, Any]
) -> Callable[[int], Any]:
    from jaxrisk.problems import gym_sessions

    if isinstance(environment, gymnasium.vector.VectorEnv):
        snapshot = gym_sessions.copy_vector_env(environment)
        return lambda _: gym_sessions.copy_vector_env(snapshot)
    if isinstance(environment, str):
        make_env = functools.partial(
            gymnasium.make, _make_quietly(gymnasium, environment, arguments).spec
        )
    elif isinstance(environment, gymnasium.Env):
        make_env = functools.partial(copy.deepcopy, copy.deepcopy(environment))
    elif callable(environment):
        make_env = environment
    else:
        raise InputError(
            "environment must be an id, an Env, a function that returns one, or a VectorEnv; got "
            f"{type(environment).__name__}"
        )
    return functools.partial(gym_sessions.vectorize, make_env)


def _run_trial(trial: Any) -> tuple[ArrayTree, np.ndarray]:
    """Return the observations and the rewards under random actions, along one leading axis."""
    env = trial.env
    size = sum(leaf.size for leaf in jax.tree.leaves(trial.reset(seed=0)))
    step_count = max(1, min(TRIAL_TRANSITIONS // env.num_envs, MAX_TRIAL_VALUES // size))
    env.action_space.seed(0)
    no_resets = np.zeros(env.num_envs, bool)
    steps = [trial.step(env.action_space.sample(), no_resets) for _ in range(step_count)]
    joined = jax.tree.map(lambda *leaves: np.concatenate(leaves), *steps)
    return joined.restart_observation, joined.signals


def _get_step_limit(env: Any) -> int | None:
    """Return the `max_episode_steps` of a vector environment, or None if it has none."""
    base = env.unwrapped
    if not hasattr(base, "envs"):
        return getattr(base, "max_episode_steps", None)
    # Only an environment from the registry has a spec that reports its `TimeLimit`.
    first = base.envs[0]
    return (
        first.get_wrapper_attr("_max_episode_steps")
        if first.has_wrapper_attr("_max_episode_steps")
        else None
    )


def _build_placeholder_state(template: ArrayTree, key: jax.Array) -> ArrayTree:
    return jax.tree.map(jnp.asarray, template)


def _build_placeholder_outcomes(
    template: ArrayTree, cost_names: Sequence[str], key: jax.Array, count: int
) -> HostOutcome:
    outcome = HostOutcome(
        template, jnp.zeros(()), jnp.bool(False), dict.fromkeys(cost_names, jnp.zeros(()))
    )
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (count, *jnp.shape(leaf))), outcome)


def _return_outcome(state: ArrayTree, action: jax.Array, outcome: HostOutcome) -> HostOutcome:
    return outcome
