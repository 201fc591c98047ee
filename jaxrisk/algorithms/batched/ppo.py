"""Proximal policy optimization (Schulman et al. 2017) of an expected utility of the return."""

import dataclasses
import functools
import math
from typing import Annotated, Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from annotated_types import Ge, Le
from jax import lax
from jaxtyping import Array

from jaxrisk.algorithms.batched.advantages import (
    Advantages,
    divide_or_zero,
    estimate_advantages,
    standardize,
    subtract_group_baseline,
)
from jaxrisk.algorithms.batched.base import BatchedLearner, BatchedState
from jaxrisk.algorithms.batched.utility import Utility
from jaxrisk.algorithms.batched.visits import VisitStatistics, measure_visits
from jaxrisk.core.errors import InputError
from jaxrisk.core.moments import Moments
from jaxrisk.core.ranges import Fraction, NonNegative, Positive
from jaxrisk.core.struct import pytree_dataclass, static_field
from jaxrisk.core.types import ArrayTree, Params
from jaxrisk.critics.gae import compute_gae
from jaxrisk.critics.gaussian import (
    GaussianCritic,
    GaussianCriticWeights,
    Prediction,
    TargetScale,
    compute_critic_loss,
    update_target_scale,
)
from jaxrisk.critics.variance import compute_direct_td_errors
from jaxrisk.envs.discounting import compute_decay_steps
from jaxrisk.envs.host import is_on_host
from jaxrisk.envs.protocol import Problem, get_observation_size, has_discrete_observations
from jaxrisk.envs.spaces import Box
from jaxrisk.rollout.parallel import (
    EpisodeProgress,
    ParallelSteps,
    collect_parallel_steps,
    start_episodes,
)

PassCount = Annotated[int, Ge(1), Le(1024)]

TRUNCATION_WEIGHT = 1e-2
"""An episode is truncated, and bootstrapped, once `discount ** t` falls below this value."""
MAX_EPISODE_STEPS = 2**14
"""Bounds an undiscounted episode in which the policy never terminates."""
MAX_ALIGNED_HORIZON = 64
"""Up to this horizon, a rollout is by default exactly one episode long."""
BATCH_SIZE_FACTOR = 3.0
"""The default batch has this many transitions per square root of the budget."""
MAX_BATCH_VALUES = 2**24
"""Bounds the default batch's transitions times the size of an observation."""
SMALL_BATCH_SIZE = 4096
"""A batch up to this size is used for four epochs by default, and a larger one for two."""
DEFAULT_GROUP_SIZE = 4
TRACES_PER_EPISODE = 6
"""By default, the trace length 1 / (1 − λ) is this many times shorter than an episode."""
TRACES_PER_ROLLOUT = 2.5
"""A shorter rollout would bootstrap from the critic sooner than λ asks."""
DEFAULT_EPISODE_LENGTH = 120
"""The length that is assumed for that rule if there is no horizon."""
DECAY_RANGE = 0.7, 0.98


class CriticState(NamedTuple):
    """The critic of one signal."""

    weights: GaussianCriticWeights
    optimizer_state: optax.OptState
    scale: TargetScale


class PPOState(NamedTuple):
    """The critics and the environments of a run of `PPO`."""

    critics: list[CriticState]
    """One for each signal in `Objective.list_signals`."""
    progress: EpisodeProgress
    is_staggered: Array
    """Whether each environment is in its first episode, which is truncated at a random step."""
    noiseless_progress: EpisodeProgress | None


class _Samples(NamedTuple):
    """The training data, with a leading axis over transitions."""

    inputs: Array
    action: Array
    """The action's index, or its value before squashing."""
    log_probability: Array
    advantage: Array
    targets: list[Prediction]


@pytree_dataclass
class PPO(BatchedLearner):
    """The clipped policy gradient, with generalized advantage estimation. See `BatchedLearner`.

    Environments continue from one iteration to the next. An episode that is truncated, by the
    simulator's `time_limit` or once `discount ** t` is 0.01, is bootstrapped from the critic.

    Attributes:
      critic: A `GaussianCritic`, or the network to wrap in one. Every cost constraint has its own.
      epochs: The number of passes over an iteration's transitions.
      minibatches: The number of gradient steps per epoch.
      group_size: This many environments have common random numbers in the problem, and serve as
        each other's baseline. By default it is 4 if a rollout holds whole episodes, or else 1.
      clip: The probability ratio has no gradient beyond 1 ± `clip`.
      decay: The λ of generalized advantage estimation.
      barrier: The initial weight of the log barrier, which keeps every discrete action likely
        enough to be tried. It falls linearly to 0.
      noiseless_fraction: This many additional environments, relative to `env_count`, run without
        action noise, and give the multipliers their estimates. By default it is 0.5 if costs are
        constrained and the actions are a `Box`, since the noise alone may exceed such a bound.
    """

    critic: Any = GaussianCritic()
    epochs: PassCount | None = static_field(default=None)
    minibatches: PassCount = static_field(default=4)
    group_size: PassCount | None = static_field(default=None)
    clip: Positive = 0.2
    decay: Fraction | None = None
    barrier: NonNegative = 0.02
    noiseless_fraction: Fraction | None = static_field(default=None)

    supports_gymnasium = True

    def on(self, problem: Problem) -> Self:
        is_wrapped = isinstance(self.critic, GaussianCritic)
        critic = self.critic if is_wrapped else GaussianCritic(self.critic)
        return dataclasses.replace(super().on(problem), critic=critic)

    def check(self, problem: Problem) -> None:
        super().check(problem)
        for name in ("noise", "final_noise"):
            if isinstance(value := getattr(self, name), int | float) and value == 0:
                raise InputError(f"PPO learns from its action noise, so {name} must be positive")
        if self.env_count and self.group_size and self.env_count % self.group_size:
            raise InputError(
                f"env_count ({self.env_count}) must be a multiple of group_size ({self.group_size})"
            )
        if self.noiseless_fraction and has_discrete_observations(problem):
            raise InputError(
                f"noiseless_fraction needs a simulator; got {self.noiseless_fraction} for a table"
            )
        if self.minibatches > self.count_transitions(1):
            raise InputError(
                f"minibatches ({self.minibatches}) must not exceed env_count times rollout_length "
                f"({self.count_transitions(1)})"
            )

    def _suggest_settings(self, problem: Problem, transitions: int) -> dict[str, Any]:
        episode_length = problem.horizon or math.inf
        decay = 1 - TRACES_PER_EPISODE / (problem.horizon or DEFAULT_EPISODE_LENGTH)
        decay = float(np.clip(decay, *DECAY_RANGE))
        length = self.rollout_length or 2 ** round(math.log2(TRACES_PER_ROLLOUT / (1 - decay)))
        if not self.rollout_length and episode_length <= MAX_ALIGNED_HORIZON:
            length = int(episode_length)
        target_size = min(
            BATCH_SIZE_FACTOR * transitions**0.5, MAX_BATCH_VALUES / get_observation_size(problem)
        )
        env_count = self.env_count or 2 ** max(2, round(math.log2(target_size / length)))
        env_count += -env_count % (self.group_size or 1)
        relative_size = env_count * length / SMALL_BATCH_SIZE
        # Environments that end their episodes at different steps cannot share random numbers.
        is_aligned = length % episode_length == 0 and env_count >= DEFAULT_GROUP_SIZE**2
        is_aligned &= not is_on_host(problem)
        is_continuous = isinstance(getattr(problem, "actions", None), Box)
        return {
            "rollout_length": length,
            "env_count": env_count,
            "group_size": math.gcd(DEFAULT_GROUP_SIZE, env_count) if is_aligned else 1,
            "epochs": 4 if relative_size <= 1 else 2,
            "learning_rate": 0.1 * min(1, relative_size) ** 0.5,
            "decay": decay,
            "noiseless_fraction": 0.5 if is_continuous and self.risk.cost_constraints else 0.0,
            "noise": 0.5 if is_continuous else 1.0,
            "final_noise": 0.05 if is_continuous else 1.0,
        }

    def _count_noiseless_envs(self) -> int:
        return math.ceil((self.noiseless_fraction or 0) * (self.env_count or 0))

    def _init_estimator(self, problem: Problem, key: Array) -> PPOState:
        assert self.env_count is not None
        assert self.rollout_length is not None
        critic_key, reset_key = jax.random.split(key)
        weights = self.critic.init(problem, critic_key)
        scale = TargetScale(jnp.zeros(()), jnp.zeros(()), jnp.zeros(()))
        critic = CriticState(weights, self._build_optimizer().init(weights), scale)
        progress = start_episodes(problem, reset_key, self.env_count, self.group_size or 1)
        step_limit = _compute_step_limit(problem)
        # In lockstep, the environments would cover only one part of a long episode per iteration.
        is_staggered = not problem.horizon or self.rollout_length % problem.horizon != 0
        fractions = jnp.linspace(0, 1, self.env_count + 1)[1:] if is_staggered else 1
        remaining_steps = jnp.full(self.env_count, jnp.ceil(fractions * step_limit), jnp.int32)
        noiseless_progress = None
        if count := self._count_noiseless_envs():
            noiseless_progress = start_episodes(problem, jax.random.fold_in(reset_key, 1), count)
            noiseless_progress = noiseless_progress._replace(
                remaining_steps=jnp.full(count, step_limit)
            )
        return PPOState(
            critics=[critic] * self._signal_count,
            progress=progress._replace(remaining_steps=remaining_steps),
            is_staggered=jnp.full(self.env_count, is_staggered),
            noiseless_progress=noiseless_progress,
        )

    def _improve_policy(
        self, problem: Problem, state: BatchedState, key: Array
    ) -> tuple[BatchedState, VisitStatistics]:
        assert self.rollout_length is not None
        progress, steps = collect_parallel_steps(
            problem,
            self.policy,
            state.params,
            state.estimator.progress,
            key,
            self.rollout_length,
            _compute_step_limit(problem),
            self.group_size or 1,
        )
        if state.noiseless_returns is not None:
            state = self._track_noiseless_returns(problem, state, jax.random.fold_in(key, 1))
        state, samples = self._build_samples(problem, state, steps)
        state = self._run_epochs(problem, state, samples)
        state = state._replace(estimator=state.estimator._replace(progress=progress))
        return state, measure_visits(problem, steps, steps.progress.weight)

    def _track_noiseless_returns(
        self, problem: Problem, state: BatchedState, key: Array
    ) -> BatchedState:
        assert self.rollout_length is not None
        assert state.noiseless_returns is not None
        progress, steps = collect_parallel_steps(
            problem,
            self.policy,
            state.params._replace(noise=jnp.zeros(())),
            state.estimator.noiseless_progress,
            key,
            self.rollout_length,
            _compute_step_limit(problem),
        )
        # A truncated episode is assumed to continue at its own average rate.
        sums = jnp.stack([signal.next_earned for signal in self._list_signal_steps(steps)])
        returns = sums / (1 - jnp.where(steps.next_weight < 1, steps.next_weight, 0))
        buffer = state.noiseless_returns.add(
            returns.reshape(len(returns), -1),
            jnp.ravel(steps.transitions.ends_episode & steps.is_real),
            state.iteration,
        )
        estimator = state.estimator._replace(noiseless_progress=progress)
        return state._replace(noiseless_returns=buffer, estimator=estimator)

    def _build_samples(
        self, problem: Problem, state: BatchedState, steps: ParallelSteps
    ) -> tuple[BatchedState, _Samples]:
        """Record the completed episodes, and compute the advantages and the critic's targets."""
        estimator: PPOState = state.estimator
        transitions = steps.transitions
        inputs = _merge_leading_axes(jnp.concatenate([transitions.state, transitions.next_state]))
        if not has_discrete_observations(problem):
            inputs = state.params.inputs.normalize(inputs)
        signals = self._list_signal_steps(steps)
        predictions = [
            jax.tree.map(
                lambda leaf: leaf.reshape(2, *transitions.reward.shape),
                self.critic.predict(problem, critic.weights, critic.scale, inputs),
            )
            for critic in estimator.critics
        ]

        episode_counts = jnp.cumsum(transitions.ends_episode, axis=0)
        is_cut_short = estimator.is_staggered & (episode_counts == 1) & (transitions.discount > 0)
        returns = [
            jnp.ravel(signal.next_earned + signal.next_weight * prediction.moments.mean[1])
            for signal, prediction in zip(signals, predictions, strict=True)
        ]
        is_complete = jnp.logical_and(transitions.ends_episode, ~is_cut_short)
        is_complete &= steps.is_real
        state, utilities = self._track_returns(state, jnp.stack(returns), is_complete.ravel())

        estimates, critics, targets = zip(
            *map(self._process_signal, signals, predictions, utilities, estimator.critics),
            strict=True,
        )
        advantages, sensitivity, _ = functools.reduce(optax.tree.add, estimates)
        if self.group_size is not None and self.group_size > 1:
            advantages = subtract_group_baseline(advantages, self.group_size)
        if self.observes_return:
            # With the return in the state, a positive weight per state preserves the optimum.
            advantages = divide_or_zero(advantages, sensitivity)
        else:
            # As is usual, the gradient of an expected sum omits the discount weight of the state.
            is_linear = state.is_risk_neutral | self.risk.is_linear_program
            advantages /= jnp.where(is_linear, steps.progress.weight, 1)
        is_staggered = estimator.is_staggered & (episode_counts[-1] == 0)
        estimator = estimator._replace(critics=list(critics), is_staggered=is_staggered)

        inputs = inputs[: advantages.size]
        outputs = self._compute_outputs(problem, state.params, inputs)
        action = _merge_leading_axes(transitions.action)
        if jnp.issubdtype(action.dtype, jnp.floating):
            action = outputs + _merge_leading_axes(steps.action_noise)
        log_probability, _ = _evaluate_actions(outputs, action)
        samples = _Samples(
            inputs, action, log_probability, standardize(advantages).ravel(), list(targets)
        )
        return state._replace(estimator=estimator), samples

    def _list_signal_steps(self, steps: ParallelSteps) -> list[ParallelSteps]:
        """Return `steps` with each signal in turn as the reward."""
        transitions, progress, *_ = steps
        rewards = self.risk.list_signals(transitions.reward, transitions.costs)
        sums = self.risk.list_signals(progress.earned, progress.spent)
        return [
            steps._replace(
                transitions=transitions._replace(reward=reward),
                progress=progress._replace(earned=earned),
            )
            for reward, earned in zip(rewards, sums, strict=True)
        ]

    def _process_signal(
        self, steps: ParallelSteps, predictions: Prediction, utility: Utility, critic: CriticState
    ) -> tuple[Advantages, CriticState, Prediction]:
        """Return one signal's advantages, its critic after rescaling, and that critic's targets."""
        assert self.decay is not None
        estimate = estimate_advantages(utility, steps, predictions, critic.scale.std, self.decay)
        moments, next_moments = map(Moments, *predictions.moments)
        td_errors = compute_direct_td_errors(steps.transitions, moments, next_moments)
        corrections = compute_gae(steps.transitions, td_errors, self.decay)
        targets = optax.tree.add_scale(moments, steps.is_real, corrections)
        weights, scale = update_target_scale(critic.weights, critic.scale, targets)
        target = jax.tree.map(jnp.ravel, Prediction(targets, estimate.target_residual))
        return estimate, critic._replace(weights=weights, scale=scale), target

    def _compute_outputs(self, problem: Problem, params: Params, inputs: Array) -> Array:
        """Return the logits or the Gaussian's means, in units of the noise."""
        if has_discrete_observations(problem):
            logits = self.policy.compute_logits(params, problem)
            return jnp.where(problem.action_mask, logits, -jnp.inf)[inputs]
        sampler = self.policy.build_sampler(params, problem)
        return jax.vmap(sampler.compute_outputs)(inputs) / sampler.params.noise

    def _run_epochs(self, problem: Problem, state: BatchedState, samples: _Samples) -> BatchedState:
        assert self.epochs is not None
        barrier_weight = self.barrier * (1 - self._get_progress(state.iteration))

        def compute_policy_loss(weights: ArrayTree, samples: _Samples) -> Array:
            params = self._replace_weights(state.params, weights)
            outputs = self._compute_outputs(problem, params, samples.inputs)
            log_probability, barrier = _evaluate_actions(outputs, samples.action)
            ratio = jnp.exp(jnp.minimum(log_probability - samples.log_probability, 10))
            clipped_ratio = jnp.clip(ratio, 1 - self.clip, 1 + self.clip)
            gain = jnp.minimum(ratio * samples.advantage, clipped_ratio * samples.advantage)
            return -jnp.mean(gain + barrier_weight * barrier)

        def update_critic(inputs: Array, critic: CriticState, target: Prediction) -> CriticState:
            def compute_loss(weights: GaussianCriticWeights) -> Array:
                prediction = self.critic.predict(problem, weights, critic.scale, inputs)
                return compute_critic_loss(prediction, target, critic.scale)

            gradient = jax.grad(compute_loss)(critic.weights)
            weights, optimizer_state = self._descend(
                self.critic, critic.weights, critic.optimizer_state, gradient, state.iteration
            )
            return CriticState(weights, optimizer_state, critic.scale)

        minibatches = _split_minibatches(
            samples, len(state.estimator.is_staggered), self.minibatches
        )

        def update(index: Array, carry: ArrayTree) -> ArrayTree:
            minibatch = jax.tree.map(lambda leaf: leaf[index % self.minibatches], minibatches)
            (weights, optimizer_state), critics = carry
            gradient = jax.grad(compute_policy_loss)(weights, minibatch)
            return (
                self._descend(self.policy, weights, optimizer_state, gradient, state.iteration),
                list(
                    map(
                        functools.partial(update_critic, minibatch.inputs),
                        critics,
                        minibatch.targets,
                    )
                ),
            )

        carry = (self._get_weights(state.params), state.optimizer_state), state.estimator.critics
        (weights, optimizer_state), critics = lax.fori_loop(
            0, self.epochs * self.minibatches, update, carry
        )
        return state._replace(
            params=self._replace_weights(state.params, weights),
            optimizer_state=optimizer_state,
            estimator=state.estimator._replace(critics=critics),
        )


def _compute_step_limit(problem: Problem) -> Array:
    """Return the number of steps after which an episode is truncated."""
    max_steps = problem.horizon or getattr(problem, "time_limit", None) or MAX_EPISODE_STEPS
    decay_steps = compute_decay_steps(jnp.asarray(problem.discount, float), TRUNCATION_WEIGHT)
    return jnp.clip(decay_steps, 1, max_steps).astype(jnp.int32)


def _evaluate_actions(outputs: Array, action: Array) -> tuple[Array, Array]:
    """Return the log probability of every `action` up to a constant, and the log barrier.

    The barrier is the mean log probability of the available discrete actions. Unlike the entropy,
    it keeps a gradient once the softmax has saturated.
    """
    sum_elements = jax.vmap(jnp.sum)
    if jnp.issubdtype(action.dtype, jnp.floating):
        return -sum_elements((action - outputs) ** 2) / 2, jnp.zeros(())
    log_probabilities = jax.nn.log_softmax(outputs)
    is_taken = jax.nn.one_hot(action, outputs.shape[-1], dtype=bool)
    barrier = jnp.mean(log_probabilities, axis=-1, where=outputs > -jnp.inf)
    return sum_elements(jnp.where(is_taken, log_probabilities, 0)), sum_elements(barrier)


def _merge_leading_axes(array: Array) -> Array:
    return array.reshape(-1, *array.shape[2:])


def _split_minibatches(samples: _Samples, env_count: int, count: int) -> _Samples:
    """Deal the transitions into `count` minibatches, each of which has every step and environment.

    A fixed diagonal pattern replaces a random permutation, whose sort is slow on a CPU.
    """
    size = len(samples.advantage) // count
    step, env = jnp.divmod(jnp.arange(size * count), env_count)
    indices = (step * env_count + (step + env) % env_count).reshape(size, count).T
    return jax.tree.map(lambda leaf: leaf[indices], samples)
