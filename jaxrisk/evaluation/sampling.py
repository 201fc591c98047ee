"""Monte Carlo evaluation of a policy, with confidence intervals. It never reads a model."""

import functools
import math
from typing import Self

import jax
import numpy as np

from jaxrisk import rollout
from jaxrisk.core.errors import InputError
from jaxrisk.core.tracers import is_traced
from jaxrisk.envs.horizon import KnownModel
from jaxrisk.envs.host import get_budget_fraction
from jaxrisk.envs.protocol import Problem, has_discrete_observations
from jaxrisk.evaluation.confidence_intervals import (
    BOUND_DIRECTIONS,
    Z_95,
    compute_interval_offsets,
)
from jaxrisk.evaluation.empirical import EmpiricalReturnDistribution
from jaxrisk.evaluation.episode_batches import (
    MAX_BATCHES_PER_CALL,
    describe_failure,
    estimate_rounding_error,
    get_batch_size,
    simulate_batches,
)
from jaxrisk.evaluation.held_out import HeldOutSample, has_held_out_states
from jaxrisk.evaluation.returns import StatisticsWithBounds, build_nan_statistics
from jaxrisk.evaluation.signals import estimate_with_costs, select_cost_spec
from jaxrisk.measures import Mean, Variance
from jaxrisk.networks.mlp import MLP
from jaxrisk.objectives import Objective
from jaxrisk.policies.gibbs import Gibbs
from jaxrisk.policies.neural import NetworkPolicy
from jaxrisk.policies.spec import PolicySpec

MIN_BATCHES = 4
MAX_BATCHES = 8192
MIN_EVALUATION_TRANSITIONS = 2**22
"""The smallest sample from which a policy's final statistics are reported."""
DEFAULT_BLOCK_COUNT = 4
"""The length of an average-reward trajectory, in blocks of `rollout.BLOCK_STEPS` steps."""
MIXING_TEST_BLOCK_COUNTS = (16, 128, 1024)
"""The trajectory lengths that are tried in turn, until two consecutive ones' intervals overlap."""
MIXING_TEST_Z = 3.0
"""The half-width of those intervals in standard errors."""
DELAYED_REWARD_WEIGHT = 1e-18
"""One batch is simulated until `discount ** t` is this small, to detect rewards that start late."""

SLOW_MIXING_MESSAGE = (
    "the average reward still depends on the trajectory length at {steps:,} steps, so the chain "
    "mixes too slowly to be measured; give a discount or a horizon"
)


class MonteCarloSample:
    """An extensible sample of one policy's episodes, simulated in batches of `get_batch_size`.

    Samples with the same key use common random numbers. The constructor simulates a pilot batch,
    which is not included in any estimate.

    Args:
      spec: The policy to simulate.
      key: A PRNG key.
      stores_returns: Whether to store every return, as tail measures and the heavy-tail tests
        require. Otherwise only sums of powers are stored.
      block_count: The length of an average-reward trajectory, in blocks of `rollout.BLOCK_STEPS`.

    Attributes:
      batch_count: The number of batches that have been requested, excluding the pilot.
      transitions: The number of simulated transitions, including the pilot.
      episode_length: The length of the pilot's longest episode.
      failure_message: Why the sample cannot be used, or None if it can.
    """

    def __init__(
        self,
        spec: PolicySpec,
        key: jax.Array,
        stores_returns: bool = False,
        block_count: int = DEFAULT_BLOCK_COUNT,
    ) -> None:
        self.batch_count = 0
        self.transitions = 0
        self.failure_message: str | None = None
        self._spec = jax.device_put(spec)
        self._key = jax.device_put(key)
        # Entry (i, j, k) is the sum of xⁱ xʲ xᵏ, where x is a return minus `_offset`.
        self._power_sums = np.zeros((3, 3, 3))
        self._stored_returns: list[np.ndarray] | None = [] if stores_returns else None
        self._truncation_weight = rollout.EVALUATION_TRUNCATION_WEIGHT
        self._cost_samples: dict[str, MonteCarloSample] = {}
        self._truncation_error = 0.0  # The estimated size of the truncated rewards.

        # The other batches subtract the pilot's mean, which preserves their float32 precision.
        self._block_count = DEFAULT_BLOCK_COUNT
        self._offset = np.float32(0)
        self._offset = np.float32(np.nan_to_num(self._simulate_pilot().mean()))
        self.episode_length = self.transitions // get_batch_size(spec.problem)
        self._truncation_error = 0.0
        self._block_count = block_count
        self._transitions_per_batch = self.transitions * block_count // DEFAULT_BLOCK_COUNT
        self._relative_error = estimate_rounding_error(self.episode_length)

    def count_batches_within(self, transitions: float) -> int:
        """Return how many batches fit in `transitions`, from `MIN_BATCHES` to `MAX_BATCHES`."""
        transitions *= get_budget_fraction(self._spec.problem)
        return int(np.clip(transitions / self._transitions_per_batch, MIN_BATCHES, MAX_BATCHES))

    def detect_delayed_rewards(self) -> None:
        """Rerun the pilot with a later truncation, and keep that if it changes the returns."""
        if self.failure_message:
            return
        short_returns = self._simulate_pilot()
        rounding_error = self._relative_error * (abs(self._offset) + np.abs(short_returns).mean())
        tolerance = 10 * self._truncation_error + rounding_error  # 10 is a safety factor.
        previous_transitions = self.transitions
        self._truncation_weight = DELAYED_REWARD_WEIGHT
        long_returns = self._simulate_pilot()
        if np.abs(long_returns - short_returns).mean() > tolerance:
            self._transitions_per_batch = self.transitions - previous_transitions
        else:
            self._truncation_weight = rollout.EVALUATION_TRUNCATION_WEIGHT
        self.failure_message = None
        self._truncation_error = 0.0

    def ensure_batches(self, batch_count: int) -> Self:
        """Simulate until the sample has `batch_count` batches or has failed, and return `self`."""
        while self.batch_count < batch_count and not self.failure_message:
            new_batch_count = min(MAX_BATCHES_PER_CALL, batch_count - self.batch_count)
            values = self._simulate(1 + self.batch_count, new_batch_count)
            powers = _compute_powers(values)
            self._power_sums += (powers[:, None] * powers) @ powers.T
            self.batch_count += new_batch_count
            if self._stored_returns is not None:
                self._stored_returns.append(values[0])
        self.batch_count = max(self.batch_count, batch_count)
        return self

    @property
    def returns(self) -> np.ndarray:
        """The stored returns in float64, in an order that depends only on the key."""
        return np.concatenate(self._stored_returns or [], dtype=np.float64) + self._offset

    def build_distribution(self, z: float = Z_95) -> EmpiricalReturnDistribution:
        """Return the distribution of the stored returns, with intervals of `z` standard errors."""
        returns = self.returns
        deviation = np.sqrt(np.mean((returns - self._offset) ** 2))
        rounding_error = self._relative_error * (abs(self._offset) + deviation)
        value_error = float(rounding_error + self._truncation_error)
        return EmpiricalReturnDistribution(returns, value_error, z)

    def estimate_statistics(
        self, objective: Objective | None = None, z: float = Z_95
    ) -> StatisticsWithBounds:
        """Estimate the statistics that `objective` depends on, or NaN if the sample has failed.

        Args:
          objective: The objective. With None, only the mean and the variance are estimated.
          z: The half-width of the confidence intervals in standard errors.
        """
        if self.failure_message:
            return build_nan_statistics(objective)
        if objective is not None and objective.cost_constraints:
            return estimate_with_costs(objective, functools.partial(self._estimate_signal, z))
        if objective is not None and objective.augments_state:
            return self.build_distribution(z).estimate_statistics(objective)
        sample_size = self._power_sums[0, 0, 0]
        # Convert z to Student's t quantile, to first order in 1 / sample_size. This matters for the
        # few trajectories of an average reward.
        z *= 1 + (z**2 + 1) / (4 * sample_size)
        mean_x = self._power_sums[0, 0, 1] / sample_size
        mean = self._estimate_quadratic(np.array([0, 1, 0]), z) + self._offset
        variance = np.maximum(self._estimate_quadratic(np.array([mean_x**2, -2 * mean_x, 1]), z), 0)
        std = math.sqrt(variance[0])
        mean_error = self._relative_error * (abs(mean[0]) + std) + self._truncation_error
        variance_error = self._relative_error * variance[0] + 2 * std * self._truncation_error
        mean += BOUND_DIRECTIONS * mean_error
        variance += BOUND_DIRECTIONS * variance_error
        if self._stored_returns is not None:
            distribution = self.build_distribution(z)
            mean = distribution.remove_unsupported_bounds(Mean(), mean)
            variance = distribution.remove_unsupported_bounds(Variance(), variance)
        return StatisticsWithBounds.from_intervals(mean, np.maximum(variance, 0), int(sample_size))

    def _estimate_signal(
        self, z: float, name: str | None, objective: Objective
    ) -> StatisticsWithBounds:
        """Evaluate the reward, or the cost `name` by simulating the same episodes again."""
        if name is None:
            return self.estimate_statistics(objective, z)
        if name not in self._cost_samples:
            spec = select_cost_spec(self._spec, name)
            self._cost_samples[name] = MonteCarloSample(spec, self._key, stores_returns=True)
        sample = self._cost_samples[name].ensure_batches(self.batch_count)
        return sample.estimate_statistics(objective, z)

    def _estimate_quadratic(self, coefficients: np.ndarray, z: float) -> np.ndarray:
        """Return (value, low, high) of E `coefficients` · (1, x, x²); x is return − `_offset`."""
        sample_size = self._power_sums[0, 0, 0]
        mean = coefficients @ self._power_sums[0, 0] / sample_size
        centered = coefficients - np.array([mean, 0, 0])
        # The means of (1, x, x²) times the squared deviation of the quadratic from its mean.
        weighted_powers = self._power_sums @ centered @ centered / sample_size
        variance = np.maximum(weighted_powers[0], 0)
        third_moment = weighted_powers @ centered
        return mean + compute_interval_offsets(variance, third_moment, sample_size, z)

    def _simulate_pilot(self) -> np.ndarray:
        """Return the returns of batch 0 minus `_offset`, in float64."""
        return self._simulate(0, 1)[0].astype(np.float64)

    def _simulate(self, start_index: int, batch_count: int) -> np.ndarray:
        """Simulate batches, and record their cost, their truncation error and any failure.

        Returns:
          The returns minus `_offset`, shape [1, episodes]. For the average reward, the time
          averages of x = reward − `_offset` and of x², shape [2, trajectories]. All are NaN after
          a failure.
        """
        batches = simulate_batches(
            self._spec,
            self._key,
            self._offset,
            self._truncation_weight,
            self._block_count,
            start_index,
            batch_count,
        )
        batches = jax.device_get(batches)
        values = np.asarray(batches.values[:batch_count])
        self.transitions += int(batches.steps) * values.shape[-1]
        self._truncation_error = max(self._truncation_error, float(batches.remainder))
        if not np.isfinite(values).all():
            self.failure_message = describe_failure(self._spec, batches.is_finite)
            values = np.full_like(values, np.nan)
        return np.concatenate(values, axis=-1)


def sample_policy(
    spec: PolicySpec, key: jax.Array, transitions: float
) -> MonteCarloSample | HeldOutSample:
    """Return a sample of about `transitions` or more, tested for truncation and mixing errors.

    If the simulator has held-out states, the sample is one episode from each of them instead.

    Raises:
      InputError: If a reward is not finite, the remainder of the return does not decay, or the
        chain of an average reward does not mix.
    """
    if has_held_out_states(spec.problem):
        return HeldOutSample(spec, key)
    if spec.problem.average:
        return _sample_average_reward(spec, key, transitions)
    sample = MonteCarloSample(spec, key, stores_returns=True)
    if spec.problem.discount < 1:
        sample.detect_delayed_rewards()
    _extend_or_raise(sample, transitions)
    return sample


def check_episodes_end(problem: Problem) -> None:
    """Raise `InputError` if an undiscounted simulator's episodes do not end under a random policy.

    A problem that contains tracers is not checked.
    """
    if is_traced(problem) or isinstance(problem, KnownModel):
        return
    with jax.core.eval_context():
        if problem.horizon or problem.average or problem.discount < 1:
            return
        policy = Gibbs() if has_discrete_observations(problem) else NetworkPolicy(MLP(layers=0))
        spec = PolicySpec(problem, policy, policy.init(problem))
        sample = MonteCarloSample(spec, jax.random.key(0))
    if sample.failure_message:
        raise InputError(sample.failure_message)


def _compute_powers(values: np.ndarray) -> np.ndarray:
    """Return the powers 0, 1 and 2 of the result of `_simulate` in float64, shape [3, episodes]."""
    values = values.astype(np.float64)
    squares = values[1] if len(values) > 1 else values[0] ** 2
    return np.stack([np.ones_like(squares), values[0], squares])


def _extend_or_raise(sample: MonteCarloSample, transitions: float) -> None:
    sample.ensure_batches(sample.count_batches_within(transitions))
    if sample.failure_message:
        raise InputError(sample.failure_message)


def _sample_average_reward(
    spec: PolicySpec, key: jax.Array, transitions: float
) -> MonteCarloSample:
    """Lengthen the trajectories until a sample's intervals overlap those of the previous one."""
    previous = None
    total_transitions = 0
    for block_count in MIXING_TEST_BLOCK_COUNTS:
        sample_key = jax.random.fold_in(key, block_count)
        sample = MonteCarloSample(spec, sample_key, block_count=block_count)
        # The shortest trajectories serve only as a reference, so they get a smaller budget.
        _extend_or_raise(sample, transitions / 8 if previous is None else transitions)
        total_transitions += sample.transitions
        statistics = sample.estimate_statistics(z=MIXING_TEST_Z)
        if previous is not None and _has_overlap(statistics, previous):
            sample.transitions = total_transitions
            return sample
        previous = statistics
    max_steps = MIXING_TEST_BLOCK_COUNTS[-1] * rollout.BLOCK_STEPS
    raise InputError(SLOW_MIXING_MESSAGE.format(steps=max_steps))


def _has_overlap(left: StatisticsWithBounds, right: StatisticsWithBounds) -> bool:
    return bool(np.less_equal([left.low[:2], right.low[:2]], [right.high[:2], left.high[:2]]).all())
