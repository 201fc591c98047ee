"""Steps copies of a Gymnasium vector environment, whatever its autoreset mode."""

import collections
import copy
import itertools
import secrets
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from jaxrisk.core.cost_names import COST_PREFIX, DEFAULT_COST, key_by_cost_name, parse_cost_heading
from jaxrisk.core.errors import wrap_user_errors
from jaxrisk.core.types import ArrayTree
from jaxrisk.envs.host import HostStep

MAX_SESSIONS = 64
"""Beyond this, the least recently attached batch is closed, and its run starts new episodes."""


def read_costs(info: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries `cost`, `cost_NAME` and those of a dict `costs`, by the cost's name."""
    costs: dict[str, Any] = {}
    for key, value in info.items():
        if key in (DEFAULT_COST, "costs"):
            if isinstance(value, Mapping):  # A vector environment adds a mask _NAME for each.
                value = {name: entry for name, entry in value.items() if not name.startswith("_")}
            costs |= key_by_cost_name(value)
        elif isinstance(key, str) and (heading := parse_cost_heading(key)):
            costs[heading.removeprefix(COST_PREFIX)] = value
    return costs


class _FloatCosts(gymnasium.Wrapper):
    """Adds the costs to `info` as floats. A vector environment would cast them all to the first
    one's type, and so round a cost of 0.5 that follows an integer 0."""

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if costs := read_costs(info):
            other_entries = {
                key: value for key, value in info.items() if not read_costs({key: value})
            }
            info = other_entries | {"costs": {name: float(cost) for name, cost in costs.items()}}
        return observation, reward, terminated, truncated, info


def vectorize(make_env: Callable[[], gymnasium.Env], count: int) -> VectorEnv:
    """Return a vector environment of `count` new environments."""
    return SyncVectorEnv([make_env] * count, copy=False, autoreset_mode=AutoresetMode.DISABLED)


def copy_vector_env(env: VectorEnv) -> VectorEnv:
    """Return an independent copy. That of an `AsyncVectorEnv` steps in this process."""
    base = env.unwrapped
    replacements = {}
    if isinstance(base, AsyncVectorEnv):
        replacements[id(base)] = SyncVectorEnv(base.env_fns, autoreset_mode=base.autoreset_mode)
    return copy.deepcopy(env, replacements)


class VectorStepper:
    """Gives one vector environment the semantics of `Sessions.step`.

    Attributes:
      env: The environment.
      cost_names: The costs that a step returns. A cost that `info` lacks is 0.
      observed_cost_names: Every cost that an `info` has held.
    """

    def __init__(self, env: VectorEnv, cost_names: Sequence[str]) -> None:
        self.env = env
        self.cost_names = cost_names
        self.observed_cost_names: set[str] = set()
        if isinstance(base := env.unwrapped, SyncVectorEnv):
            base.envs = list(map(_FloatCosts, base.envs))
        self._mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        # Vector wrappers and native implementations need not support a partial reset.
        self._can_reset = self._mode is AutoresetMode.DISABLED or isinstance(env, SyncVectorEnv)
        self._is_waiting = self._was_done = np.zeros(env.num_envs, bool)

    def reset(self, seed: int) -> ArrayTree:
        """Start new episodes, and return their observations."""
        self._is_waiting = self._was_done = np.zeros(self.env.num_envs, bool)
        return _copy_arrays(self.env.reset(seed=seed)[0])

    def step(self, actions: np.ndarray, must_reset: np.ndarray) -> HostStep:
        observation, reward, terminated, truncated, info = self.env.step(actions)
        restart_observation = observation = _copy_arrays(observation)
        is_done = np.logical_or(terminated, truncated)
        signals = np.column_stack([reward, *self._list_costs(info)])
        is_same_step = self._mode is AutoresetMode.SAME_STEP
        if is_same_step and is_done.any():
            observation = _copy_arrays(observation)
            for index in np.flatnonzero(is_done):
                finals = jax.tree.leaves(_copy_arrays(info["final_obs"][index]))
                for leaf, final in zip(jax.tree.leaves(observation), finals, strict=True):
                    leaf[index] = final
            final_signals = np.column_stack([reward, *self._list_costs(info["final_info"])])
            signals = np.where(is_done[:, None], final_signals, signals)
        is_padding = self._is_waiting
        if self._can_reset:
            mask = must_reset & ~is_done if is_same_step else must_reset | is_done
            if mask.any():
                restart_observation = _copy_arrays(self.env.reset(options={"reset_mask": mask})[0])
        else:
            is_new_episode = is_done if is_same_step else self._was_done
            self._is_waiting = (is_padding | is_done | must_reset) & ~is_new_episode
            self._was_done = is_done
        flags = np.column_stack([terminated & ~is_padding, truncated & ~is_padding, is_padding])
        return HostStep(observation, restart_observation, signals * ~is_padding[:, None], flags)

    def _list_costs(self, info: Mapping[str, Any]) -> list[np.ndarray]:
        costs = read_costs(info)
        self.observed_cost_names.update(costs)
        zeros = np.zeros(self.env.num_envs)
        return [np.asarray(costs.get(name, zeros), float) for name in self.cost_names]


class _Batch:
    """`count` environments, in as many vector environments as that takes."""

    def __init__(self, steppers: list[VectorStepper], count: int) -> None:
        self.steppers = steppers
        self.count = count
        self.is_running: np.ndarray | None = None
        """For a single episode in every environment, whether it continues."""

    def reset(self, seed: int) -> ArrayTree:
        size = self.steppers[0].env.num_envs
        return self._join(
            [stepper.reset(seed + index * size) for index, stepper in enumerate(self.steppers)]
        )

    def step(self, actions: np.ndarray, must_reset: np.ndarray) -> HostStep:
        shape = len(self.steppers), self.steppers[0].env.num_envs
        actions = np.resize(actions, shape + actions.shape[1:])  # Surplus environments are ignored.
        return self._join(
            list(map(VectorStepper.step, self.steppers, actions, np.resize(must_reset, shape)))
        )

    def _join(self, results: list[ArrayTree]) -> Any:
        return jax.tree.map(lambda *leaves: np.concatenate(leaves)[: self.count], *results)


class GymSessions:
    """Implements `Sessions`. It is safe to use from several threads.

    Args:
      name: The environment's name in error messages.
      make_vector_env: Returns a new vector environment, of the given size if that can be chosen.
      convert_actions: Maps a batch of the policy's actions into the action space.
    """

    def __init__(
        self,
        name: str,
        make_vector_env: Callable[[int], VectorEnv],
        convert_actions: Callable[[np.ndarray], np.ndarray],
        cost_names: Sequence[str],
    ) -> None:
        self._name = name
        self._make_vector_env = make_vector_env
        self._convert_actions = convert_actions
        self.cost_names = cost_names
        self._batches: collections.OrderedDict[int, _Batch] = collections.OrderedDict()
        # An id from the checkpoint of another process must not match one of these.
        self._ids = itertools.count(secrets.randbelow(2**30))
        self._lock = threading.Lock()

    def attach(
        self, session: int, count: int, seed: int, is_single_episode: bool
    ) -> tuple[int, ArrayTree | None]:
        observation = None
        with wrap_user_errors(self._name):
            with self._lock:
                batch = self._batches.pop(session, None)
                needs_reset = batch is None
                batch = batch or self._take_finished_batch(count) or self._make_batch(count)
                batch.is_running = np.ones(count, bool) if is_single_episode else None
                session = next(self._ids)
                self._batches[session] = batch
                if len(self._batches) > MAX_SESSIONS:
                    for stepper in self._batches.popitem(last=False)[1].steppers:
                        stepper.env.close()
            if needs_reset:
                observation = batch.reset(seed)
        return session, observation

    def step(self, session: int, actions: np.ndarray, must_reset: np.ndarray) -> HostStep:
        with self._lock:
            batch = self._batches[session]
            self._batches.move_to_end(session)
        with wrap_user_errors(self._name):
            result = batch.step(self._convert_actions(actions), must_reset)
        if batch.is_running is not None:
            batch.is_running = batch.is_running & ~(must_reset | result.flags.any(axis=1))
        return result

    def _take_finished_batch(self, count: int) -> _Batch | None:
        for session, batch in self._batches.items():
            if batch.count == count and batch.is_running is not None and not batch.is_running.any():
                return self._batches.pop(session)
        return None

    def _make_batch(self, count: int) -> _Batch:
        envs = [self._make_vector_env(count)]
        while len(envs) * envs[0].num_envs < count:
            envs.append(self._make_vector_env(count))
        return _Batch([VectorStepper(env, self.cost_names) for env in envs], count)


def _copy_arrays(observation: Any) -> ArrayTree:
    """Copy an observation, whose buffers the environment may reuse, into plain containers."""
    if isinstance(observation, Mapping):
        return {key: _copy_arrays(value) for key, value in observation.items()}
    if isinstance(observation, tuple):
        return tuple(map(_copy_arrays, observation))
    return np.array(observation)
