"""Steps the environments of a `HostSimulator` from compiled code, one batch per callback."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxrisk.core.types import ArrayTree, EnvState
from jaxrisk.envs.host import HostOutcome, HostStep
from jaxrisk.envs.protocol import Transition
from jaxrisk.envs.simulator import SimulatorState
from jaxrisk.policies.protocol import ParametricPolicy
from jaxrisk.rollout.stepping import apply_action, step_env
from jaxrisk.rollout.types import RolloutNoise


def attach_session(
    problem: Any, session: ArrayLike, reset_state: EnvState, key: Array, is_single_episode: bool
) -> tuple[Array, EnvState, Array]:
    """Continue the episodes of `session`, or start new ones. See `Sessions.attach`.

    Args:
      reset_state: A batch of the problem's initial states, with placeholder observations.

    Returns:
      The new session, `reset_state` with the initial observations, and whether those are valid.
    """
    template = _describe(_get_simulator_state(reset_state).state)
    count = jax.tree.leaves(template)[0].shape[0]

    def attach(session: Array, seed: Array) -> tuple[int, ArrayTree, bool]:
        new_session, observation = problem.sessions.attach(
            int(session), count, int(seed), is_single_episode
        )
        zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape), template)
        return new_session, zeros if observation is None else observation, observation is not None

    result_template = _describe((jnp.int32(0), template, False))
    seed = jax.random.bits(key, dtype=jnp.uint32)
    session, observation, is_reset = _call_host(attach, result_template, session, seed)
    return session, _set_observations(reset_state, observation), is_reset


def step_batch(
    problem: Any,
    policy: ParametricPolicy,
    sampler: ArrayTree,
    return_offset: ArrayLike,
    session: Array | None,
    env_state: EnvState,
    noise: RolloutNoise,
    bootstraps: bool = True,
) -> tuple[Array | None, EnvState, Transition, Array | None]:
    """Apply `step_env` to a batch of environments, which are on the host unless `session` is None.

    Args:
      bootstraps: Whether a truncation by the host keeps its discount. Otherwise, or if there is no
        discount, it terminates the episode.

    Returns:
      The session, the states to continue from, the transitions, and which of them are padding.
    """
    if session is None:
        take_step = functools.partial(step_env, problem, policy, sampler, return_offset)
        return None, *jax.vmap(take_step)(env_state, noise), None
    observations = jax.vmap(problem.observe)(env_state)
    actions = jax.vmap(policy.select_action, (None, 0, 0))(sampler, observations, noise.policy)
    inner_state = _get_simulator_state(env_state)
    must_reset = noise.restart
    if problem.horizon:
        must_reset |= inner_state.time + 1 >= problem.horizon

    def step(session: Array, actions: Array, must_reset: Array) -> tuple[Array, HostStep]:
        return session, problem.sessions.step(
            int(session), np.asarray(actions), np.asarray(must_reset)
        )

    count = len(must_reset)
    signals = jnp.zeros((count, 1 + len(problem.sessions.cost_names)))
    template = HostStep(inner_state.state, inner_state.state, signals, jnp.zeros((count, 3), bool))
    # Returning the session keeps XLA from moving the callback out of a loop.
    session, result = _call_host(
        step,
        _describe((session, template)),
        session,
        jax.vmap(problem.convert_action)(actions),
        must_reset,
    )
    terminated, truncated, is_padding = result.flags.T
    reward, *costs = result.signals.T
    outcome = HostOutcome(
        result.observation,
        reward,
        terminated | (truncated & ((problem.discount == 1) | (not bootstraps))),
        dict(zip(problem.sessions.cost_names, costs, strict=True)),
    )
    noise = RolloutNoise(
        noise.policy,
        _replace_nodes(noise.problem, HostOutcome, lambda _: outcome),
        _set_observations(noise.reset_state, result.restart_observation),
        noise.restart | truncated | is_padding,
    )
    apply_actions = jax.vmap(functools.partial(apply_action, problem, return_offset))
    return session, *apply_actions(env_state, actions, noise), is_padding


def _call_host(function: Callable[..., ArrayTree], template: ArrayTree, *args: ArrayTree) -> Any:
    def call_and_cast(*args: ArrayTree) -> ArrayTree:
        return jax.tree.map(
            lambda spec, leaf: np.asarray(leaf, spec.dtype), template, function(*args)
        )

    return jax.pure_callback(call_and_cast, template, *args, vmap_method="sequential")


def _describe(tree: ArrayTree) -> ArrayTree:
    return jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(jnp.shape(leaf), jnp.result_type(leaf)), tree
    )


def _get_simulator_state(state: EnvState) -> SimulatorState:
    """Return the innermost state. Every wrapper holds it in its field `state`."""
    return state if isinstance(state, SimulatorState) else _get_simulator_state(state.state)


def _set_observations(state: EnvState, observation: ArrayTree) -> EnvState:
    return _replace_nodes(state, SimulatorState, lambda node: node._replace(state=observation))


def _replace_nodes(tree: ArrayTree, cls: type, replace: Callable[[Any], ArrayTree]) -> ArrayTree:
    return jax.tree.map(
        lambda node: replace(node) if isinstance(node, cls) else node,
        tree,
        is_leaf=lambda node: isinstance(node, cls),
    )
