"""Independent implementations that jaxrisk is benchmarked against.

The training baselines import nothing from jaxrisk. `numba_loops` and `rlax_scan` implement `spsa`
and `score` with their default settings, but without validation, for a problem that starts in
state 0 and has neither terminal states nor reward noise. Each has a function `compile_training`,
which takes a `TrainingJob`.
"""

from typing import NamedTuple

import numpy as np

# The constants of the two algorithms that are not settings.
EPISODE_WINDOW = 16
OFFSET_STEP_SIZE = np.float32(0.2)
OCCUPANCY_STEP_SIZE = np.float32(0.3)
UNIFORM_OCCUPANCY = np.float32(0.01)
NOVELTY_DISCOUNT = np.float32(0.95)
LOGIT_RANGE = np.float32(3)
MAX_WEIGHTED_STEP_SIZE = np.float32(0.5)


class Settings(NamedTuple):
    """The settings of a problem and a jaxrisk algorithm, with every schedule as an array.

    Attributes:
      discount: The discount factor γ.
      max_variance: The bound on the variance of the return.
      iteration_count: The number of policy updates.
      rollout_length: The number of transitions per rollout.
      restart_probability: The per-step probability of returning to the initial state.
      direction_count: The number of SPSA directions per iteration.
      perturbation_size: The SPSA perturbation size β.
      exploration_length: The number of transitions of `score`'s exploration policy per iteration.
      error_decays: The factors on `score`'s sums of TD errors, shape [iteration_count].
      critic_step_sizes: The critic's step sizes, shape [iteration_count].
      actor_step_sizes: The actor's step sizes, shape [iteration_count].
      weight_decays: The actor's weight decay, shape [iteration_count].
      radii: The bound on the magnitude of each parameter, shape [iteration_count].
      multiplier_step_sizes: The Lagrange multiplier's step sizes, shape [iteration_count].
      penalty: The coefficient of the augmented Lagrangian.
      warm_up: The number of iterations over which the constraint violation is ramped up.
      band: The relative violation at which the multiplier's step saturates.
      multiplier_offset: The value below which the multiplier moves additively.
      adam_b1: Adam's decay rate for the first moment.
      adam_b2: Adam's decay rate for the second moment.
      average_fraction: Approximately the final fraction of the run over which θ is averaged.
    """

    discount: np.float32
    max_variance: np.float32
    iteration_count: int
    rollout_length: int
    restart_probability: np.float32
    direction_count: int
    perturbation_size: np.float32
    exploration_length: int
    error_decays: np.ndarray
    critic_step_sizes: np.ndarray
    actor_step_sizes: np.ndarray
    weight_decays: np.ndarray
    radii: np.ndarray
    multiplier_step_sizes: np.ndarray
    penalty: np.float32
    warm_up: np.float32
    band: np.float32
    multiplier_offset: np.float32
    adam_b1: np.float32
    adam_b2: np.float32
    average_fraction: np.float32


class TrainingJob(NamedTuple):
    """The input of a baseline's `compile_training`.

    Attributes:
      algorithm_name: "spsa" or "score".
      probability: The outcome probabilities, padded with 0 to shape [states, actions, outcomes].
      next_state: The next state of each outcome, with the same shape.
      reward: The mean reward of each outcome, with the same shape.
      settings: The settings of the problem and the algorithm.
      seed_count: The number of independent runs.
    """

    algorithm_name: str
    probability: np.ndarray
    next_state: np.ndarray
    reward: np.ndarray
    settings: Settings
    seed_count: int
