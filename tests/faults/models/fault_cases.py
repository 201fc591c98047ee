"""Problems that violate an assumption of the library or stress its numerics.

Load one as `fault_cases.py:NAME`. Like the built-in problems, they are named by nouns.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxrisk


def reset_to_zero(key):
    return 0.0


def all_actions_forbidden():
    """Build an MDP in which every action of state 2 has the reward −inf."""
    transitions = np.zeros((3, 2, 3))
    transitions[0, 0, 1] = 1
    transitions[0, 1, 2] = 1
    transitions[1, :, 1] = 1
    transitions[2, :, 2] = 1
    rewards = np.array([[-1, -1], [-1, -1], [-np.inf, -np.inf]])
    return jaxrisk.from_arrays(transitions, rewards, discount=0.9)


def long_cohort(state_count=100):
    """Build a dense survival chain with a state-dependent death rate and a reward of 1 per step."""
    death_rate = 0.02 + 0.06 * np.arange(state_count) / state_count
    state, next_state = np.indices((state_count, state_count + 1))
    probability = np.where(
        next_state < state_count, (1 - death_rate[:, None]) / state_count, death_rate[:, None]
    )
    return jaxrisk.from_outcomes(state, 0, next_state, probability, 1.0, discount=1)


def growing_rewards():
    """Build a simulator whose rewards grow almost as fast as the discount weight decays."""

    def step(value, action, key):
        return 1.05 * value, value * jax.random.uniform(key, maxval=2), False

    return jaxrisk.simulator(lambda key: 1.0, step, jnp.log, actions=2, discount=0.95)


def slow_mixing():
    """Build a simulator that alternates between two reward regimes every 5,000 steps."""

    def step(age, action, key):
        reward = jnp.where(age < 5000, 1.0, -1 + 3 * jax.random.normal(key))
        return (age + 1) % 10_000, reward, False

    return jaxrisk.simulator(lambda key: 0, step, actions=2)


def rare_loss():
    """Build a one-step simulator with a loss of 1,000 at probability 1e-4."""

    def step(state, action, key):
        noise_key, loss_key = jax.random.split(key)
        reward = jax.random.normal(noise_key) - 1000 * (jax.random.uniform(loss_key) < 1e-4)
        return state, reward, True

    return jaxrisk.simulator(reset_to_zero, step, actions=2)


def lognormal_loss():
    """Build a one-step simulator whose loss has no finite moment-generating function."""

    def step(state, action, key):
        return state, -jnp.exp(0.5 * jax.random.normal(key)), True

    return jaxrisk.simulator(reset_to_zero, step, actions=2)


def numpy_randomness():
    """Build a simulator that samples from NumPy, which tracing would freeze into a constant."""
    rng = np.random.default_rng(3)

    def step(state, action, key):
        return state, jnp.where(action == 1, 1 + 10 * rng.normal(), 0.5), True

    return jaxrisk.simulator(reset_to_zero, step, actions=2)


def int64_state():
    """Build a simulator whose state overflows int32."""

    def step(cents, action, key):
        return cents, cents[0] / 100, True

    return jaxrisk.simulator(lambda key: np.array([3_000_000_000]), step, actions=2)


def float64_state():
    """Build a simulator whose state increments are lost in float32."""

    def step(balance, action, key):
        return balance + 1.0, balance - 1e8, False

    return jaxrisk.simulator(lambda key: np.float64(1e8), step, actions=2, horizon=5)


def large_offset():
    """Build a simulator whose reward noise is below the resolution of float32."""

    def step(state, action, key):
        return state, 1e8 + jax.random.normal(key), False

    return jaxrisk.simulator(reset_to_zero, step, actions=2, horizon=5)


def swapped_outputs():
    """Build a simulator whose step returns (next_state, done, reward)."""

    def step(state, action, key):
        return state, state >= 4, 2.5 + action

    return jaxrisk.simulator(reset_to_zero, step, actions=2, horizon=5)


def rare_infinity():
    """Build a simulator whose reward is infinite with probability 1e-5."""

    def step(state, action, key):
        return state, jnp.where(jax.random.uniform(key) < 1e-5, jnp.inf, 1.0), False

    return jaxrisk.simulator(reset_to_zero, step, actions=2, horizon=5)


def closed_over_array(payoffs=(1.0, 2.0)):
    """Build a simulator whose rewards are constants of a nested jitted function."""
    table = jnp.array(payoffs)
    step = jax.jit(lambda state, action, key: (state, table[action], True))
    return jaxrisk.simulator(reset_to_zero, step, actions=2, discount=0.9)
