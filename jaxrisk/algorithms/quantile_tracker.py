"""Tracks the return threshold ν that state augmentation compares the accumulated return with."""

import collections
import dataclasses
from typing import Annotated, Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from annotated_types import Ge, Le
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike

from jaxrisk import rollout
from jaxrisk.algorithms.learner import ThresholdParams
from jaxrisk.backends.scan import scan_linear_recurrence
from jaxrisk.core.ranges import Positive
from jaxrisk.core.schedules import Schedule
from jaxrisk.core.struct import pytree_dataclass, static_field
from jaxrisk.core.types import Numeric, Params
from jaxrisk.envs.protocol import Problem, get_cost_names, has_discrete_observations
from jaxrisk.envs.return_augmentation import LevelCount, ReturnAugmentedEnv
from jaxrisk.envs.signals import ScalarizedEnv
from jaxrisk.measures import Chance, CVaR, Distribution, Entropic
from jaxrisk.objectives import Objective, ReturnStatistics
from jaxrisk.objectives.objective import STDS_PER_UNIT
from jaxrisk.objectives.statistics import compute_positive_std
from jaxrisk.policies.protocol import ParametricPolicy
from jaxrisk.rollout import EpisodeState, RolloutLength

MEAN_WEIGHT = 0.01
"""The weight of the mean in the utility. It gives a gradient where the tail is unaffected."""
MAX_RETURN_COUNT = 2**30
MIN_EFFECTIVE_FRACTION = 0.25
"""The smallest effective sample size of an exponential utility's weights, per sampled return."""
AVERSION_FACTORS = 0.5 ** np.arange(16)


class QuantileTrackerState(NamedTuple):
    """The state of a `QuantileTracker`.

    Attributes:
      threshold_params: The current threshold and its unit.
      position: The state of the tracker's own simulation.
      earned: The discounted sums of the signals so far in that episode, shape [signals]. The
        signals are the reward, and the negated cost of each cost constraint.
      returns: A ring buffer of the sums of the most recent episodes, shape [signals, memory].
      return_count: The number of returns since the buffer was cleared. Beyond `MAX_RETURN_COUNT`,
        it is reduced by a multiple of `memory`.
    """

    threshold_params: ThresholdParams
    position: EpisodeState
    earned: Array
    returns: Array
    return_count: Array

    @property
    def recent_returns(self) -> Distribution:
        """The empirical distribution of the returns in the buffer."""
        return self.list_distributions()[0]

    def list_distributions(self) -> list[Distribution]:
        """Return the empirical distribution of every signal's sums in the buffer."""
        is_filled = jnp.arange(self.returns.shape[1]) < jnp.maximum(self.return_count, 1)
        return [Distribution(row, is_filled / is_filled.sum()) for row in self.returns]


@pytree_dataclass
class QuantileTracker:
    """Updates ν ← ν + c (q − ν), where q is the tail quantile of recent returns.

    This has the fixed point of the update ν ← ν + c (1 − P(G < ν) / tail) of Chow and Ghavamzadeh
    (2014), where ν is the threshold and G is the return, but does not depend on the reward's scale.
    The returns come from a separate rollout, and also give the constraint violations.

    Attributes:
      step: The step size c.
      warm_up: The number of iterations over which q moves from the median to the tail quantile.
        Otherwise, if the initial policy's whole tail were one loss, ν would settle on that loss and
        the shortfall below it would have no gradient. If None, an `Algorithm` chooses a fraction of
        its run, and a standalone tracker has no warm-up.
      levels: The number of bins in which a tabular policy observes the surplus, which is the
        projected return minus ν.
      memory: The number of recent returns kept. It should include at least 100 from the tail.
      rollout_length: The number of transitions that the tracker simulates per iteration. If None,
        `Algorithm.plan` chooses it, and it is otherwise 1,024.
    """

    step: Schedule = Schedule(0.2, exponent=0.7, delay=100.0)
    warm_up: Positive | None = None
    levels: LevelCount = static_field(default=31)
    memory: Annotated[int, Ge(2), Le(2**20)] = static_field(default=1024)
    rollout_length: RolloutLength | None = static_field(default=None)

    @property
    def step_count(self) -> int:
        """The number of transitions per iteration."""
        return self.rollout_length or rollout.DEFAULT_ROLLOUT_LENGTH

    def augment_problem(
        self, objective: Objective, problem: Problem, params: ThresholdParams
    ) -> Any:
        """Return `problem` with the accumulated return in its observations, if that can help."""
        if objective.has_only_cost_risk:
            return problem
        return ReturnAugmentedEnv(problem, params.threshold, params.spread, self.levels)

    def init(
        self,
        objective: Objective,
        problem: Problem,
        policy: ParametricPolicy,
        params: Params,
        key: Array,
    ) -> tuple[QuantileTrackerState, ReturnStatistics]:
        """Simulate one rollout, and start the threshold at the median of its returns."""
        threshold_params = ThresholdParams(jnp.zeros(()), jnp.ones(()))
        augmented = self.augment_problem(objective, problem, threshold_params)
        position = rollout.draw_noise(augmented, policy, key, 1, 0.0).initial_state
        earned = jnp.zeros(1 + len(objective.cost_constraints))
        returns = jnp.zeros((len(earned), self.memory))
        state = QuantileTrackerState(threshold_params, position, earned, returns, jnp.int32(0))
        state, reward_std = self._collect_returns(objective, problem, policy, params, state, key)
        return self._update_threshold(objective, state, reward_std, iteration=0, step_size=1.0)

    def update(
        self,
        objective: Objective,
        problem: Problem,
        policy: ParametricPolicy,
        params: Params,
        state: QuantileTrackerState,
        key: Array,
        iteration: ArrayLike,
    ) -> tuple[QuantileTrackerState, ReturnStatistics]:
        """Simulate one rollout and step the threshold. Also return the buffer's statistics."""
        state, reward_std = self._collect_returns(objective, problem, policy, params, state, key)
        return self._update_threshold(objective, state, reward_std, iteration, self.step(iteration))

    def build_lagrangian_problem(
        self, objective: Objective, problem: Problem, state: QuantileTrackerState, multiplier: Array
    ) -> Problem:
        """Return the problem whose mean return is the Lagrangian, normalized to order 1."""
        returns, *cost_returns = state.list_distributions()
        cost_stds = objective.summarize(returns, *cost_returns).cost_stds
        weights = objective.weigh_measures(multiplier, state.threshold_params.spread, cost_stds)
        return_weights, cost_weights = jnp.split(weights, [len(objective.measures)])
        reward_weight: Numeric = return_weights.sum()
        offset = reward_weight * returns.mean
        if not objective.has_only_cost_risk:
            problem = self._apply_utility(objective, problem, state, return_weights)
            reward_weight = 1.0
            offset = 0.0  # The utility's own return is already near 0.
        if not objective.cost_constraints:
            return problem
        # Subtracting the expected Lagrangian keeps the values near 0 as the multipliers change.
        weights_by_name: dict[str, Numeric] = collections.defaultdict(float)
        constraints = objective.resolve_costs(get_cost_names(problem)).cost_constraints
        for constraint, weight, sums in zip(constraints, cost_weights, cost_returns, strict=True):
            weights_by_name[constraint.cost_key.cost_name] += weight
            offset += weight * sums.mean
        return ScalarizedEnv(problem, reward_weight, dict(weights_by_name), offset)

    def estimate_excess_error(self, objective: Objective, state: QuantileTrackerState) -> Array:
        """Return the standard errors of the relative violations over all the counted returns."""
        if not objective.constraints:
            return jnp.zeros(1)
        returns, *cost_returns = state.list_distributions()
        statistics = objective.summarize(returns, *cost_returns)
        units = objective.compute_units(compute_positive_std(statistics), statistics.cost_stds)
        stds = [
            Distribution(
                measure.utility(returns.values, measure.anchor(returns)), returns.probabilities
            ).std
            for measure in objective.measures[1:]
        ]
        stds += [sums.std for sums in cost_returns]
        sample_count = jnp.maximum(state.return_count, 1)
        return jnp.stack(stds) / (units[1:] * jnp.sqrt(sample_count))

    def _apply_utility(
        self, objective: Objective, problem: Problem, state: QuantileTrackerState, weights: Array
    ) -> ReturnAugmentedEnv:
        """Return the problem whose return is the sum of the measures' weighted utilities."""
        threshold, spread = state.threshold_params
        if not has_discrete_observations(problem):
            objective = temper_aversion(objective, state.recent_returns)
        tracked_measure = objective.find_measure(CVaR)
        anchors = [
            threshold if measure is tracked_measure else measure.anchor(state.recent_returns)
            for measure in objective.measures
        ]
        scale = STDS_PER_UNIT * spread
        mean_weight = MEAN_WEIGHT * weights[0] * scale ** (objective.measure.power - 1)
        utility = Partial(Objective.compute_utility, objective, anchors, weights, mean_weight)
        augmented = self.augment_problem(objective, problem, state.threshold_params)
        return dataclasses.replace(augmented, utility=utility)

    def _collect_returns(
        self,
        objective: Objective,
        problem: Problem,
        policy: ParametricPolicy,
        params: Params,
        state: QuantileTrackerState,
        key: Array,
    ) -> tuple[QuantileTrackerState, Array]:
        """Add a rollout's completed returns to the buffer. Also return its rewards' std."""
        augmented = self.augment_problem(objective, problem, state.threshold_params)
        noise = rollout.draw_noise(augmented, policy, key, self.step_count, 0.0)
        max_episode_steps = rollout.compute_truncation_horizon(problem)
        position, transitions, timesteps, _, _ = rollout.collect_trajectory(
            augmented,
            policy,
            params,
            state.position,
            noise,
            0.0,
            max_episode_steps=max_episode_steps,
        )
        weights = rollout.compute_discount_weights(problem.discount, timesteps)
        signals = objective.list_signals(transitions.reward, transitions.costs)
        earned = jnp.stack(
            [
                scan_linear_recurrence(timesteps > 0, weights * signal, initial)
                for signal, initial in zip(signals, state.earned, strict=True)
            ]
        )
        # A truncated episode is completed with the mean return.
        means = jnp.stack([returns.mean for returns in state.list_distributions()])
        totals = earned + weights * transitions.discount * means[:, None]
        counts = state.return_count + jnp.cumsum(
            jnp.asarray(transitions.ends_episode), dtype=jnp.int32
        )
        is_stored = transitions.ends_episode & (counts > counts[-1] - self.memory)
        # The out-of-range index `memory` drops the write.
        indices = jnp.where(is_stored, (counts - 1) % self.memory, self.memory)
        returns = state.returns.at[:, indices].set(totals, mode="drop")
        count = jnp.where(
            counts[-1] > MAX_RETURN_COUNT, self.memory + counts[-1] % self.memory, counts[-1]
        )
        state = QuantileTrackerState(
            state.threshold_params, position, earned[:, -1], returns, count
        )
        return state, transitions.reward.std()

    def _update_threshold(
        self,
        objective: Objective,
        state: QuantileTrackerState,
        reward_std: Array,
        iteration: Numeric,
        step_size: ArrayLike,
    ) -> tuple[QuantileTrackerState, ReturnStatistics]:
        returns, *cost_returns = state.list_distributions()
        statistics = objective.summarize(returns, *cost_returns)
        cvar = objective.find_measure(CVaR)
        chance = objective.find_measure(Chance)
        if cvar is None and chance is not None:
            threshold = chance.level
        else:
            tail = objective.settings["tail"] if cvar is None else cvar.tail
            # During the warm-up, the probability falls linearly from 1/2 until it reaches `tail`.
            progress = 1 if self.warm_up is None else iteration / self.warm_up
            threshold = returns.quantile(jnp.maximum(tail, (1 - progress) / 2))
        # Until many episodes have ended, the rewards indicate the scale better than the returns.
        stored_count = jnp.minimum(state.return_count, self.memory)
        min_spread = reward_std * self.step_count**0.5 / (1 + stored_count)
        is_constant = statistics.variance + min_spread <= 0
        min_spread = jnp.where(is_constant, state.threshold_params.spread, min_spread)
        spread = jnp.maximum(compute_positive_std(statistics), min_spread)
        threshold_params = optax.incremental_update(
            ThresholdParams(threshold, spread), state.threshold_params, step_size
        )
        return state._replace(threshold_params=threshold_params), statistics


def temper_aversion(objective: Objective, returns: Distribution) -> Objective:
    """Halve an entropic objective's aversion β until enough of `returns` carry its weight.

    Under a poor policy, exp(−βG) spans many orders of magnitude. One episode would then determine
    both the gradient and a network critic's fit. The true β applies once the returns concentrate.
    """
    measure = objective.measure
    if type(measure) is not Entropic:
        return objective
    aversions = measure.aversion * AVERSION_FACTORS
    weights = jnp.exp(-aversions[:, None] * (returns.values - returns.minimum).clip(min=0))
    fractions = returns.compute_expectation(weights) ** 2 / returns.compute_expectation(weights**2)
    is_reliable = fractions >= MIN_EFFECTIVE_FRACTION
    aversion: Numeric = jnp.where(is_reliable, aversions, aversions[-1]).max()
    return dataclasses.replace(objective, measure=Entropic(aversion))
