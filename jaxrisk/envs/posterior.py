"""The posterior over the models that could have produced a log.

It is the Bayesian bootstrap (Rubin 1981) of every pair's outcomes. That alone would rule out any
failure that a pair has not yet shown, so each pair also gets one pseudo-observation of the worst
outcome or of the best. For one rare event, these two cases give the Clopper-Pearson interval.
"""

import functools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from jaxrisk.core.concurrency import map_in_threads
from jaxrisk.envs.average_reward import with_average_reward
from jaxrisk.envs.horizon import replace_mdp
from jaxrisk.envs.log import LogRows, TransitionLog
from jaxrisk.envs.model import Model
from jaxrisk.envs.outcomes import from_outcomes

DRAW_COUNT = 39
"""The models of each kind, pessimistic and optimistic. One more would be the lowest with
probability 1 / 40, and so would the highest, which makes their range a 95% interval."""
MAX_GROUPS_PER_PAIR = 16
MAX_GROUPS = 20_000
"""Rows are grouped as finely as these limits allow, but never across pairs or next states."""
MAX_TRAINING_GROUPS = 500
"""A smaller model is faster to solve, and no verdict depends on it."""
BINS_PER_UNIT = 4, 2, 1, 0.5, 0.25
"""The resolutions of the bins on asinh(z-score), which leaves an outlier in a bin of its own."""
RANKING_SWEEPS = 100
RANGE_ROWS = 4000
MAX_RANGE_FACTOR = 10
"""A log of n rows may have shown no failure at all. A sampled model's worst outcome is therefore at
least `RANGE_ROWS` / n typical ranges from the median, up to this factor."""
EXIT_FRACTION = 0.01
"""If only termination bounds the return, this fraction of a pseudo-observation terminates. A pair
without rows could otherwise lead back to itself forever."""


class ModelPosterior:
    """The posterior after the rows of `log` at `row_indices`, or after all of them.

    `seed` determines its `draws`, as any seed of `numpy.random.default_rng`.

    Attributes:
      row_count: The number of those rows.
    """

    def __init__(
        self,
        log: TransitionLog,
        seed: int | Sequence[int] = 0,
        row_indices: np.ndarray | slice = np.s_[:],
        max_groups: int = MAX_GROUPS,
    ) -> None:
        self._log = log
        self._seed = seed
        rows = LogRows(*(column[row_indices] for column in log.rows))
        self.row_count = len(rows.pair)
        self._outcomes, self._counts = _compress_rows(rows, len(log.is_terminal), max_groups)
        self._pairs = np.flatnonzero(log.template.action_mask & ~log.is_terminal[:, None])

    @classmethod
    def from_halves(cls, log: TransitionLog, seed: int) -> tuple[Self, Self]:
        """Return posteriors for training and for evaluation, from halves of every pair's rows."""
        order = np.random.default_rng([seed, 2]).permutation(len(log.rows.pair))
        order = order[np.argsort(log.rows.pair[order], kind="stable")]
        halves: Any = ([seed, 1], order[::2], MAX_TRAINING_GROUPS), (seed, order[1::2], MAX_GROUPS)
        training, held_out = map_in_threads(lambda arguments: cls(log, *arguments), halves)
        return training, held_out

    @functools.cached_property
    def estimate(self) -> Model:
        """The model of the frequencies. A pair without rows has the two extreme outcomes."""
        return self._build_estimate(0.0)

    def build_pessimistic_model(self) -> Model:
        """Return the posterior mean under the worst pseudo-observations."""
        return self._build_model(self._counts, np.outer([1, 0], np.ones(len(self._pairs))))

    @functools.cached_property
    def draws(self) -> list[Model]:
        """The estimate, followed by models with the worst and the best pseudo-observations."""
        rng = np.random.default_rng(self._seed)
        kinds = [False, True] * DRAW_COUNT
        # A negligible weight gives the estimate the shape of a draw, so that both compile once.
        estimate = self._build_estimate(worst_weight=1e-12)
        return [estimate, *(self._sample_model(rng, kind) for kind in kinds)]

    def _build_estimate(self, worst_weight: float) -> Model:
        is_unobserved = ~np.isin(self._pairs, self._outcomes.pair)
        extreme_weights = np.array([is_unobserved + worst_weight, is_unobserved])
        return self._build_model(self._counts, extreme_weights)

    def _sample_model(self, rng: np.random.Generator, is_optimistic: bool) -> Model:
        """Sample a model under the worst pseudo-observations, or under the best."""
        extreme_weights = np.zeros((2, len(self._pairs)))
        extreme_weights[int(is_optimistic)] = rng.exponential(size=len(self._pairs))
        return self._build_model(rng.gamma(self._counts), extreme_weights, self._unseen_failure)

    @functools.cached_property
    def _extreme_outcomes(self) -> LogRows:
        """The worst outcome for every pair, then the best one, and then one that terminates."""
        signals = self._log.rows.signals
        extremes = np.array([signals.max(axis=0), signals.min(axis=0)])
        extremes[:, 0] = extremes[::-1, 0]  # The worst reward is the lowest.
        values = self._estimate_state_values()
        is_terminal = self._log.is_terminal
        states = np.array([np.nanargmin(values), np.nanargmax(values), is_terminal.argmax()])
        count = len(self._pairs)
        signals = extremes[[0, 1, 0]].repeat(count, axis=0)
        return LogRows(np.tile(self._pairs, 3), states.repeat(count), signals)

    @functools.cached_property
    def _unseen_failure(self) -> np.ndarray:
        """The signals of the worst outcome that a sampled model allows for."""
        signals = self._log.rows.signals
        low, median, high = np.quantile(signals, [0.1, 0.5, 0.9], axis=0)
        # A constant signal has no range, so its magnitude stands in for one.
        ranges = np.where(np.ptp(signals, axis=0), high - low, np.where(median, abs(median), 1))
        signs = np.append(-1, np.ones(len(median) - 1))
        distant = signs * median + min(RANGE_ROWS / len(signals), MAX_RANGE_FACTOR) * ranges
        return signs * np.maximum(distant, (signs * signals).max(axis=0))

    def _estimate_state_values(self) -> np.ndarray:
        """Return approximate optimal values under the whole log's frequencies, or NaN."""
        log = self._log
        pair, next_state, signals = log.rows
        counts = log.counts.ravel()
        keys, multiplicities = np.unique(pair * len(log.counts) + next_state, return_counts=True)
        edge_pair, edge_state = np.divmod(keys, len(log.counts))
        reward_sums = np.bincount(pair, signals[:, 0], len(counts))
        problem = log.template.problem
        values = np.zeros(len(log.counts))
        for _ in range(min(problem.horizon or RANKING_SWEEPS, RANKING_SWEEPS)):
            future = multiplicities * np.nan_to_num(values)[edge_state]
            sums = reward_sums + problem.discount * np.bincount(edge_pair, future, len(counts))
            action_values = sums / np.where(counts > 0, counts, np.nan)
            values = np.fmax.reduce(action_values.reshape(log.counts.shape), axis=1)
        return np.where(log.is_terminal, 0, values)

    def _build_model(
        self, weights: np.ndarray, extreme_weights: np.ndarray, worst: np.ndarray | None = None
    ) -> Model:
        template = self._log.template
        mdp = template.mdp
        pair, next_state, signals = map(
            np.concatenate, zip(self._outcomes, self._extreme_outcomes, strict=True)
        )
        exit_weights = self._log.must_terminate * EXIT_FRACTION * extreme_weights.sum(axis=0)
        weights = np.concatenate([weights, *extreme_weights, exit_weights])
        if worst is not None:
            signals[len(self._counts) :][: len(self._pairs)] = worst
        reward, *costs = signals.T
        state, action = np.divmod(pair, mdp.action_mask.shape[1])
        built = from_outcomes(
            state,
            action,
            next_state,
            weights / np.bincount(pair, weights)[pair],
            reward,
            discount=mdp.discount,
            start=np.bincount(mdp.start_state, mdp.start_probability, len(mdp.action_mask)),
            labels=template.labels,
            costs=dict(zip(mdp.cost_names, costs, strict=True)),
        )
        built = with_average_reward(built) if mdp.average else built
        return template._replace(problem=replace_mdp(template.problem, built))


def _compress_rows(rows: LogRows, state_count: int, max_groups: int) -> tuple[LogRows, np.ndarray]:
    """Return outcomes and their counts, with the rows' mean and variance for every transition.

    A group of unequal rows becomes two outcomes, one standard deviation to each side of its mean.
    """
    transitions = _number_groups([rows.pair * state_count + rows.next_state])
    max_groups = transitions.max(initial=0) + min(
        MAX_GROUPS_PER_PAIR * len(np.unique(rows.pair)), max_groups
    )
    groups = _number_groups([transitions, *rows.signals.T])
    means, stds = _compute_group_moments(transitions, rows.signals)
    scores = np.arcsinh((rows.signals - means[transitions]) / np.where(stds, stds, 1)[transitions])
    for resolution in BINS_PER_UNIT:
        if groups.max(initial=0) <= max_groups:
            break
        groups = _number_groups([transitions, *np.round(resolution * scores).T])

    means, stds = _compute_group_moments(groups, rows.signals)
    _, firsts, counts = np.unique(groups, return_index=True, return_counts=True)
    is_split = stds.any(axis=1)
    indices = np.append(firsts, firsts[is_split])
    signals = np.vstack([means - stds, (means + stds)[is_split]])
    counts = np.append(counts / (1 + is_split), counts[is_split] / 2)
    return LogRows(rows.pair[indices], rows.next_state[indices], signals), counts


def _number_groups(columns: list[np.ndarray]) -> np.ndarray:
    """Return consecutive integers from 0, which are equal for rows that agree in all `columns`."""
    groups = np.zeros(len(columns[0]), int)
    for column in columns:
        values, codes = np.unique(column, return_inverse=True)
        groups = np.unique(groups * len(values) + codes, return_inverse=True)[1]
    return groups


def _compute_group_moments(groups: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the means and the standard deviations, which are exact for a constant group."""
    _, firsts, counts = np.unique(groups, return_index=True, return_counts=True)

    def average(matrix: np.ndarray) -> np.ndarray:
        return np.column_stack([np.bincount(groups, column) / counts for column in matrix.T])

    means = values[firsts] + average(values - values[firsts][groups])
    return means, np.sqrt(average((values - means[groups]) ** 2))
