"""Checks that a compiled simulator behaves as its Python source does.

The checks trace the simulator twice, and run a batch of trial episodes under random actions in both
32-bit and 64-bit precision.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrisk.core.errors import InputError, wrap_user_errors
from jaxrisk.core.precision import make_array_views
from jaxrisk.core.tracing import check_repeatable, trace_uncached
from jaxrisk.core.types import EnvNoise
from jaxrisk.envs.discounting import compute_effective_horizon
from jaxrisk.envs.protocol import get_costs
from jaxrisk.envs.simulator import Simulator, SimulatorState
from jaxrisk.envs.spaces import Box

MAX_TRIAL_STEPS = 8192
DEFAULT_TRIAL_STEPS = 1024
"""The length of a trial episode if the discount is 1 and there is no horizon."""
MIN_TRIAL_EPISODES = 32
MAX_TRIAL_EPISODES = 1024
TARGET_TRIAL_TRANSITIONS = 2**16
"""The total number of steps in all trial episodes, before the episode count is clipped."""
TRIAL_TRUNCATION_WEIGHT = 1e-3
"""Trial episodes are truncated once `discount ** t` falls below this value."""
MAX_STANDARD_ERRORS = 6.0
"""A 32-bit and a 64-bit estimate may differ by this many standard errors of their difference."""
MEAN_TOLERANCE = 1e-4
"""The allowed rounding error of the mean return, relative to an episode's sum of |reward|."""
MIN_MAGNITUDE = 1e-10
"""The lower bound on that sum. Smaller rewards are treated as rounding errors around 0."""
VARIANCE_TOLERANCE = 1e-2
"""The relative difference in the rewards' variance that is allowed beyond sampling error."""
MAX_ROUNDING_VARIANCE = 1e-3
"""The fraction of the rewards' variance that rounding them to float32 may add."""
MIN_RELATIVE_STD = 1e-12
"""Rewards whose standard deviation is below this fraction of their magnitude count as constant."""


def check_simulator_repeatable(problem: Simulator) -> None:
    """Raise `InputError` if tracing the user's functions twice gives different programs."""
    check_repeatable("the simulator", functools.partial(_take_step, problem))


def check_episodes(problem: Simulator, build_simulator: Callable[[], Simulator]) -> None:
    """Run `problem` under random actions, and check that JAX does not silently alter its outputs.

    Args:
      problem: The simulator to check.
      build_simulator: Builds `problem` again, with the dtypes of the current precision.

    Raises:
      InputError: If a done flag is neither 0 nor 1, or a signal differs between 32 and 64 bits.
    """
    actions = _sample_actions(problem, _compute_trial_shape(problem))
    with wrap_user_errors("the simulator"):
        signals_32, has_valid_flags = jax.device_get(_run_trial_episodes(problem, actions))
    if not has_valid_flags:
        raise InputError(
            "step returned a value other than 0 or 1 for done; return (next_state, reward, done) "
            "in that order, with a boolean done"
        )
    if jax.config.values["jax_enable_x64"]:
        return
    try:
        with jax.enable_x64():
            signals_64 = np.asarray(
                _run_trial_episodes(make_array_views(build_simulator()), actions)[0]
            )
    except Exception:  # Code that runs only in 32 bits has no 64-bit result to compare with.
        return
    prefixes = ["", *(f"with the cost {name} as the reward, " for name in problem.cost_names)]
    for prefix, rewards_32, rewards_64 in zip(prefixes, signals_32, signals_64, strict=True):
        if not np.isfinite(rewards_64).all():
            continue
        difference = _describe_difference(rewards_32.astype(np.float64), rewards_64)
        if difference and not _uses_constant_key(problem):
            raise InputError(
                "float32 and int32 change this simulator's result: under random actions, "
                f"{prefix}{difference}; rescale or center its states and rewards, or run in 64 "
                "bits by setting the environment variable JAX_ENABLE_X64=1"
            )


def _compute_trial_shape(problem: Simulator) -> tuple[int, int]:
    """Return the number of steps and the number of trial episodes."""
    horizon = compute_effective_horizon(problem, TRIAL_TRUNCATION_WEIGHT)
    step_count = DEFAULT_TRIAL_STEPS if math.isinf(horizon) else int(min(horizon, MAX_TRIAL_STEPS))
    episode_count = TARGET_TRIAL_TRANSITIONS // step_count
    return step_count, int(np.clip(episode_count, MIN_TRIAL_EPISODES, MAX_TRIAL_EPISODES))


def _describe_difference(rewards_32: np.ndarray, rewards_64: np.ndarray) -> str | None:
    """Describe how discounted rewards differ between 32 and 64 bits, or return None if they agree.

    Both arrays have shape [steps, episodes]. JAX samples different random numbers in 64 bits, so
    the comparison is statistical.
    """
    if not np.isfinite(rewards_32).all():
        return "a reward is finite only in 64 bits"
    rewards = np.stack([rewards_32, rewards_64])
    magnitude = max(np.abs(rewards_64).sum(axis=0).mean(), MIN_MAGNITUDE)
    # Rounding in `t += dt` can change the episode length by one step between the two precisions.
    # In that case, compare only the steps before the last step of the shorter episodes.
    lengths = [len(np.trim_zeros(np.abs(trial).max(axis=1), "b")) for trial in rewards]
    if max(lengths) - min(lengths) == 1 and min(lengths) > 1:
        rewards = rewards[:, : min(lengths) - 1]
    returns = rewards.sum(axis=1)
    squared_deviations = ((rewards - rewards.mean(axis=(0, 2))[:, None]) ** 2).sum(axis=1)
    variance = rewards_64.var(axis=1).sum()
    mean_tolerance = MEAN_TOLERANCE * magnitude
    variance_tolerance = VARIANCE_TOLERANCE * variance + mean_tolerance**2
    for name, samples, tolerance in [
        ("the mean return", returns, mean_tolerance),
        ("the rewards' variance", squared_deviations, variance_tolerance),
    ]:
        mean_32, mean_64 = samples.mean(axis=1)
        standard_error = np.sqrt(samples.var(axis=1).sum() / samples.shape[1])
        if abs(mean_32 - mean_64) > MAX_STANDARD_ERRORS * standard_error + tolerance:
            return f"{name} is {mean_32:.6g} in 32 bits and {mean_64:.6g} in 64"
    float32_spacing = np.spacing(rewards_64.astype(np.float32)).astype(float)
    # A rounding error that is uniform over an interval of width h has the variance h² / 12.
    rounding_variance = (float32_spacing**2 / 12).mean(axis=1).sum()
    if (MIN_RELATIVE_STD * magnitude) ** 2 < variance < rounding_variance / MAX_ROUNDING_VARIANCE:
        return (
            f"the rewards have a standard deviation of {variance**0.5:.3g} at a magnitude of "
            f"{magnitude:.3g}, which float32 cannot resolve"
        )
    return None


def _take_step(problem: Simulator, key: jax.Array) -> object:
    """Return one observation and one step from an initial state."""
    batch = (problem.reset(key, 1), problem.noise(key, 1))
    state, noise = jax.tree.map(lambda leaf: leaf[0], batch)
    action = jnp.asarray(_sample_actions(problem, ()))
    return problem.observe(state), problem.step(state, action, noise)


def _uses_constant_key(problem: Simulator) -> bool:
    """Return whether the user's code samples from a fixed key, whose samples change in 64 bits."""
    jaxpr = trace_uncached("the simulator", functools.partial(_take_step, problem))
    closes_over_key = any(
        jax.dtypes.issubdtype(variable.aval.dtype, jax.dtypes.prng_key)
        for variable in jaxpr.jaxpr.constvars
    )
    return closes_over_key or "random_seed" in str(jaxpr)


def _sample_actions(problem: Simulator, batch_shape: tuple[int, ...]) -> np.ndarray:
    rng = np.random.default_rng(0)
    shape = batch_shape + problem.actions.shape
    if isinstance(problem.actions, Box):
        # A `Box` maps [−1, 1] to its bounds, and 95% of these samples lie in that interval.
        return np.asarray(rng.normal(0, 0.5, shape))
    return np.asarray(rng.integers(problem.actions.count, size=shape))


# This function runs once per precision, so its compilation time matters more than its run time.
@functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
def _run_trial_episodes(problem: Simulator, actions: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the discounted signals [1 + costs, steps, episodes], and whether done was 0 or 1."""
    step_count, episode_count = actions.shape[:2]
    start_key, step_key = jax.random.split(jax.random.key(0))

    def get_done_flag(state: SimulatorState, action: jax.Array, noise: EnvNoise) -> jax.Array:
        action = problem.actions.convert_action(action)
        _, _, done, *_ = problem.dynamics.step(state.state, action, noise)
        return jnp.reshape(done, ())

    def take_step(carry: tuple, inputs: tuple[jax.Array, jax.Array]) -> tuple[tuple, tuple]:
        state, weight = carry
        action, key = inputs
        noise = problem.noise(key, episode_count)
        done = jax.vmap(get_done_flag)(state, action, noise)
        is_valid = (done == 0) | (done == 1) | (weight == 0)
        outcome = jax.vmap(problem.step)(state, action, noise)
        state, reward, terminal, *_ = outcome
        signals = jnp.stack([reward, *(get_costs(outcome) or {}).values()])
        next_weight = jnp.where(terminal, 0, weight * problem.discount)
        return (state, next_weight), (jnp.where(weight > 0, weight * signals, 0), is_valid)

    initial_carry = (problem.reset(start_key, episode_count), jnp.ones(episode_count))
    keys = jax.random.split(step_key, step_count)
    _, (signals, is_valid) = lax.scan(take_step, initial_carry, (actions, keys))
    return signals.swapaxes(0, 1), is_valid.all()
