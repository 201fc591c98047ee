"""Simulation of a policy on a problem. No other package steps a problem during training."""

from jaxrisk.rollout.collection import collect_trajectory, estimate_pilot_mean, sample_transitions
from jaxrisk.rollout.critic_training import train_critic, train_critic_online
from jaxrisk.rollout.discounting import (
    EVALUATION_TRUNCATION_WEIGHT,
    MIN_RESTARTS,
    compute_discount_weights,
    compute_restart_probability,
    compute_truncation_horizon,
)
from jaxrisk.rollout.sampling import (
    BLOCK_STEPS,
    MAX_EPISODE_STEPS,
    SampledReturns,
    sample_returns,
    sample_reward_moments,
    sample_rewards,
)
from jaxrisk.rollout.stepping import draw_noise, step_env
from jaxrisk.rollout.types import (
    DEFAULT_ROLLOUT_LENGTH,
    BatchedRolloutState,
    EpisodeState,
    OnlineCriticUpdate,
    RolloutLength,
    RolloutNoise,
    Trajectory,
)

__all__ = [
    "BLOCK_STEPS",
    "DEFAULT_ROLLOUT_LENGTH",
    "EVALUATION_TRUNCATION_WEIGHT",
    "MAX_EPISODE_STEPS",
    "MIN_RESTARTS",
    "BatchedRolloutState",
    "EpisodeState",
    "OnlineCriticUpdate",
    "RolloutLength",
    "RolloutNoise",
    "SampledReturns",
    "Trajectory",
    "collect_trajectory",
    "compute_discount_weights",
    "compute_restart_probability",
    "compute_truncation_horizon",
    "draw_noise",
    "estimate_pilot_mean",
    "sample_returns",
    "sample_reward_moments",
    "sample_rewards",
    "sample_transitions",
    "step_env",
    "train_critic",
    "train_critic_online",
]
