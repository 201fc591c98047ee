"""Generalized advantage estimation (GAE) for the mean and the variance of the return."""

import jax.numpy as jnp
from jaxtyping import ArrayLike

from jaxrisk.backends.scan import scan_linear_recurrence
from jaxrisk.core.moments import Moments
from jaxrisk.envs.protocol import Transition


def compute_gae(transitions: Transition, td_errors: Moments, decay: ArrayLike) -> Moments:
    """Compute the advantages A of the mean and B of the variance.

        A_t = δ_t + γλ A_{t+1}
        B_t = ε_t + 2γλ δ_t A_{t+1} + γ²λ B_{t+1}

    δ and ε are the TD errors of the critic's predicted mean V and variance Λ of the return.
    With λ = 1, A_t = R_t − V(s_t) for the return R_t, and B_t = A_t² − Λ(s_t), for any critic.

    Args:
      transitions: Consecutive transitions, with a leading axis of size `rollout_length`.
      td_errors: The TD errors δ and ε, shape [rollout_length].
      decay: The GAE parameter λ, in [0, 1].

    Returns:
      A and B, shape [rollout_length].
    """
    mean_decay = decay * transitions.discount * jnp.logical_not(transitions.ends_episode)
    mean_advantages = scan_linear_recurrence(mean_decay, td_errors.mean, 0.0, reverse=True)
    variance_terms = td_errors.variance + 2 * td_errors.mean * (mean_advantages - td_errors.mean)
    variance_decay = mean_decay * transitions.discount
    variance_advantages = scan_linear_recurrence(variance_decay, variance_terms, 0.0, reverse=True)
    return Moments(mean_advantages, variance_advantages)
