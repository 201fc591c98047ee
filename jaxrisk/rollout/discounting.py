"""Quantities derived from the discount γ: weights, restart probabilities and truncation."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jaxrisk.backends.indexing import INDEX_DTYPE
from jaxrisk.envs.discounting import compute_decay_steps
from jaxrisk.envs.protocol import Problem
from jaxrisk.rollout.types import DEFAULT_ROLLOUT_LENGTH

TRAINING_TRUNCATION_WEIGHT = 1e-3
"""Training episodes are truncated once `discount ** t` falls below this value."""
EVALUATION_TRUNCATION_WEIGHT = 1e-6
"""Evaluation episodes may be truncated once `discount ** t` falls below this value."""
MIN_RESTARTS = 1
"""Restarts per rollout when the discount is near 1, which end non-terminating cycles."""
MAX_RESTART_PROBABILITY = 0.5
"""Caps the per-step restart probability, so that the later steps of episodes are still sampled."""


def compute_discount_weights(discount: ArrayLike, timesteps: Array) -> Array:
    """Compute `discount ** timesteps` through `exp`, as XLA's power is not vectorized on CPU."""
    # The floor keeps the logarithm finite for a discount of 0.
    return jnp.exp(timesteps * jnp.log(jnp.maximum(discount, 1e-30)))


def compute_restart_probability(problem: Problem, rate: ArrayLike, rollout_length: int) -> Array:
    """Compute the per-step restart probability, `rate` · max(1 − γ, 1 / `rollout_length`).

    With `rate` = 1, states are visited approximately in proportion to their discounted occupancy.
    With `rate` = 0, a rollout restarts only after a terminal step. The result is at most 1/2. A
    `rollout_length` below 1,024 counts as 1,024, so that short rollouts do not restart more often.
    The second term is omitted if the problem has a horizon, which ends any cycle.
    """
    min_probability = (
        0.0 if problem.horizon else MIN_RESTARTS / max(rollout_length, DEFAULT_ROLLOUT_LENGTH)
    )
    probability = jnp.maximum(1 - problem.discount, min_probability) * rate
    return jnp.minimum(probability, MAX_RESTART_PROBABILITY)


def compute_truncation_horizon(problem: Problem) -> Array:
    """Compute the smallest t ≥ 1 with γᵗ ≤ `TRAINING_TRUNCATION_WEIGHT`, or 2³¹ if γ = 1."""
    steps = compute_decay_steps(jnp.asarray(problem.discount), TRAINING_TRUNCATION_WEIGHT)
    return jnp.clip(steps, 1, 2.0**31).astype(INDEX_DTYPE)
