"""Evaluates a policy on a log, with intervals that allow for the error in its frequencies.

The policy is evaluated as usual on the model of the frequencies. The interval then widens by the
largest change, in each direction, among models that are drawn from the posterior. Those changes are
exact for the moments of a Markov policy, and otherwise come from common random numbers.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np

from jaxrisk.core.concurrency import map_after_first
from jaxrisk.envs.model import Model
from jaxrisk.envs.posterior import ModelPosterior
from jaxrisk.evaluation.conversion import build_policy_spec
from jaxrisk.evaluation.evaluate import EvaluationBudget, PolicyEvaluation, make_key
from jaxrisk.evaluation.returns import IntervalEstimate, ReturnDistribution, StatisticsWithBounds
from jaxrisk.evaluation.sampling import MonteCarloSample
from jaxrisk.evaluation.signals import select_cost_spec
from jaxrisk.measures import Entropic, EVaR, Measure
from jaxrisk.objectives import Objective
from jaxrisk.policies.spec import PolicySpec
from jaxrisk.policies.tabular import TabularPolicy

SAMPLING_BUDGET = EvaluationBudget(bounding_work=0)
"""Guaranteed bounds on a distribution would be slower, and lost in the posterior's interval."""
DRAW_TRANSITIONS = 2**19
MAX_DRAW_BATCHES = 128
EXPONENTIAL_MEASURES = Entropic, EVaR
"""A sample may be too small to estimate these at all. Any other measure of a table is finite."""


@dataclasses.dataclass(kw_only=True)
class LogEvaluation(PolicyEvaluation):
    """An evaluation whose `model` is the estimate of `posterior`.

    The policy must not depend on the posterior's rows. The sample size, `episodes`, counts them.
    """

    posterior: ModelPosterior
    budget: EvaluationBudget = SAMPLING_BUDGET
    _samples: dict[str | None, list[MonteCarloSample]] = dataclasses.field(
        default_factory=dict, init=False, repr=False
    )

    def estimate_signal(self, name: str | None, objective: Objective) -> StatisticsWithBounds:
        center = super().estimate_signal(name, objective)
        if isinstance(self.policy, TabularPolicy) and not objective.augments_state:
            evaluations = [
                PolicyEvaluation(model, self.policy) for model in self.posterior.draws[1:]
            ]
            draws = [center, *(one.estimate_signal(name, objective) for one in evaluations)]
        else:
            draws = [sample.estimate_statistics(objective) for sample in self._sample_models(name)]
        stacked = jax.tree.map(lambda *leaves: np.array(leaves), *(draw[:3] for draw in draws))
        is_exponential = any(isinstance(one, EXPONENTIAL_MEASURES) for one in objective.measures)
        values, lows, _ = stacked
        low = jax.tree.map(_widen_downward, center.low, values, lows if is_exponential else values)
        high = jax.tree.map(_widen_upward, center.high, values)
        low = low._replace(variance=np.maximum(low.variance, 0))
        return StatisticsWithBounds(center.value, low, high, self.posterior.row_count)

    @functools.cached_property
    def distribution(self) -> ReturnDistribution:
        draws = [sample.build_distribution() for sample in self._sample_models(None)]
        return LogReturnDistribution(super().distribution, draws, self.posterior.row_count)

    @functools.cached_property
    def _spec(self) -> PolicySpec:
        """The policy on the estimate in a draw's shape, so that their sampler compiles once."""
        return build_policy_spec(self.posterior.draws[0], self._trained_policy)

    def _sample_models(self, name: str | None) -> list[MonteCarloSample]:
        """Return a sample of the reward, or of the negated cost `name`, for each of the draws."""

        def sample_model(model: Model) -> MonteCarloSample:
            spec = build_policy_spec(model, self._trained_policy)
            spec = spec if name is None else select_cost_spec(spec, name)
            sample = MonteCarloSample(spec, make_key(self.seed, 2), not model.problem.average)
            batch_count = min(sample.count_batches_within(DRAW_TRANSITIONS), MAX_DRAW_BATCHES)
            return sample.ensure_batches(batch_count)

        if name not in self._samples:
            self._samples[name] = map_after_first(sample_model, self.posterior.draws)
        return self._samples[name]


class LogReturnDistribution(ReturnDistribution):
    """The distribution `center`, with intervals that widen by the changes from `draws[0]`."""

    def __init__(
        self, center: ReturnDistribution, draws: Sequence[ReturnDistribution], row_count: int
    ) -> None:
        self._distributions = center, *draws
        self.distribution = center.distribution
        self.episodes = row_count

    def _estimate_quantile(self, probability: float) -> IntervalEstimate:
        return self._widen(lambda returns: returns.quantile(probability), is_exponential=False)

    def _estimate_measure(self, measure: Measure) -> IntervalEstimate:
        is_exponential = isinstance(measure, EXPONENTIAL_MEASURES)
        estimate = self._widen(lambda returns: returns.measure(measure), is_exponential)
        is_nonnegative = measure.is_built_in() and measure.sign < 0
        return estimate._replace(low=max(estimate.low, 0.0)) if is_nonnegative else estimate

    def _widen(
        self, estimate: Callable[[ReturnDistribution], IntervalEstimate], is_exponential: bool
    ) -> IntervalEstimate:
        center, *draws = map_after_first(estimate, self._distributions)
        values, lows, _ = np.transpose(draws)
        low = _widen_downward(np.array(center.low), values, lows if is_exponential else values)
        high = _widen_upward(np.array(center.high), values)
        return IntervalEstimate(center.value, float(low), float(high))


@np.errstate(invalid="ignore")
def _widen_downward(low: np.ndarray, values: np.ndarray, lows: np.ndarray) -> np.ndarray:
    """Lower `low` by the largest fall from `values[0]`, or to −∞ if a draw has no lower bound."""
    is_bounded = np.isfinite(lows).all(axis=0)
    return np.where(is_bounded, low + values.min(axis=0) - values[0], -np.inf)


def _widen_upward(high: np.ndarray, values: np.ndarray) -> np.ndarray:
    return -_widen_downward(-np.asarray(high), -values, values)
