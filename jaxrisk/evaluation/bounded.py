"""Risk measures of a known model's return, with bounds that contain their true values.

`PolicyReturn` splits the return of a policy into components, which bound its moments, shortfalls
and probabilities. This module sums those bounds over a mixture of policies, and derives a bound on
every measure from them. docs/guarantees.md states what the bounds claim.

G is the return, β is the aversion of the entropic risk, and x₊ is max(x, 0). Small multiples of
`EPSILON`, and relative margins such as 1e-9, are safety margins for rounding error.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np

from jaxrisk.core.concurrency import map_in_threads
from jaxrisk.envs.model import Model
from jaxrisk.evaluation.components import Component, KnownReturns
from jaxrisk.evaluation.convexity import Bounds, bound_concave_maximum
from jaxrisk.evaluation.custom_measure import bound_custom_measure
from jaxrisk.evaluation.decision_process import DecisionProcess
from jaxrisk.evaluation.enumeration import enumerate_expected_cost
from jaxrisk.evaluation.policy_return import (
    ENUMERATION_WORK_FRACTION,
    OUTLIER_RATIO,
    PolicyReturn,
    fit_robust_grid,
    mix_distributions,
)
from jaxrisk.evaluation.returns import IntervalEstimate, ReturnDistribution, StatisticsWithBounds
from jaxrisk.measures import Chance, CVaR, Entropic, EVaR, Mean, Measure, Semivariance, Variance
from jaxrisk.planning.compensated import EPSILON
from jaxrisk.planning.entropic_bounds import bound_atom_entropic
from jaxrisk.planning.golden_section import maximize_unimodal
from jaxrisk.policies.adaptive import AdaptivePolicy
from jaxrisk.policies.tabular import TabularPolicy

DEFAULT_WORK = 6e7
"""The approximate number of outcomes that a pass over the grid may expand."""
BUILT_IN_MEASURES = (Mean, Variance, Semivariance, CVaR, Chance, Entropic, EVaR)
"""The measures with dedicated bounds. A subclass may redefine the utility, so it is not one."""
ADAPTIVE_OFFSETS = np.array([-0.5, -0.1, -0.02, 0, 0.02, 0.1, 0.5])
"""For an adaptive policy, the offsets in standard deviations of the thresholds at which shortfalls
are bounded. They are few, since each needs a backward induction."""
OFFSET_RATIO = 1.3
MAX_OFFSETS = 300
"""For a Markov policy, the threshold offsets form a geometric sequence of at most this length,
whose ratio is about `OFFSET_RATIO` unless that length is reached."""
TEMPERATURE_RANGE = (1e-18, 1e30)
"""The temperatures 1 / β that the EVaR search covers, in standard deviations."""
GOLDEN_SECTION_STEPS = 36
MAX_ENTROPIC_STEPS = 30_000
"""The longest recursion for an entropic risk."""
MAX_SEARCH_STEPS = 512
"""The longest recursion for each β that the EVaR search evaluates."""
EVAR_TOLERANCE = 1e-3
"""EVaR's bounds are refined by a search if they differ by this many standard deviations."""


class BoundedReturnDistribution(ReturnDistribution):
    """The return of a mixture of policies, one of which is sampled for each episode.

    Args:
      policy_returns: The return of every policy in the mixture.
      weights: The probability of every policy, with shape [policies].
    """

    def __init__(self, policy_returns: Sequence[PolicyReturn], weights: np.ndarray) -> None:
        self._policy_returns = list(itertools.compress(policy_returns, weights > 0))
        self._weights = weights[weights > 0]
        distributions = [returns.distribution for returns in self._policy_returns]
        self.distribution = mix_distributions(distributions, self._weights)
        self._center = float(self.distribution.mean)
        self._is_adaptive = any(returns.is_adaptive for returns in self._policy_returns)
        self._estimate_cache: dict[str, IntervalEstimate] = {}

    @classmethod
    def from_policy(
        cls, model: Model, policy: TabularPolicy | AdaptivePolicy, work: float | None = None
    ) -> Self:
        """Bound the return of `policy` on `model`. If `work` is None, it is `DEFAULT_WORK`.

        Raises:
          TooLargeError: If the model is too large to bound.
        """
        policies, weights = split_mixture(policy)
        build_return = functools.partial(PolicyReturn, model, work=work or DEFAULT_WORK)
        distribution = cls(map_in_threads(build_return, policies), weights)
        # Components are built lazily. Build them now, so that TooLargeError is raised here.
        distribution._list_components()
        return distribution

    def _estimate_measure(self, measure: Measure) -> IntervalEstimate:
        if type(measure) not in BUILT_IN_MEASURES:
            return self._bound_custom_measure(measure)
        key = repr(measure)  # A measure that contains arrays cannot be hashed.
        if key not in self._estimate_cache:
            self._estimate_cache[key] = self._bound_built_in_measure(measure)
        return self._estimate_cache[key]

    def _bound_built_in_measure(self, measure: Measure) -> IntervalEstimate:
        match measure:
            case Mean() | CVaR(tail=1) | EVaR(tail=1):
                return self._moments.get_interval("mean")
            case Variance():
                return self._moments.get_interval("variance")
            case Chance():
                return self._bound_probability_below(float(measure.level))
            case Semivariance():
                low, high = self._bound_semivariance()
            case CVaR():
                low, high = self._bound_cvar(float(measure.tail))
            case Entropic():
                low, high = self._bound_entropic(float(measure.aversion), MAX_ENTROPIC_STEPS)
            case EVaR():
                low, high = self._bound_evar(measure)
        estimate = IntervalEstimate.from_bounds(float(measure(self.distribution)), low, high)
        # A power of 2 means that the measure has squared reward units, as a variance does.
        if measure.power == 2:
            return estimate.collapse_square_if_exact(self._center)
        return estimate.collapse_if_exact(self._std)

    def _bound_custom_measure(self, measure: Measure) -> IntervalEstimate:
        """Bound a user-defined measure. Its bounds are infinite unless every path is enumerated."""
        components = []
        for weight, component in self._list_components():
            if not isinstance(component, KnownReturns):
                return IntervalEstimate(float(measure(self.distribution)), -math.inf, math.inf)
            components.append((weight, component))
        return bound_custom_measure(measure, components)

    def _estimate_quantile(self, probability: float) -> IntervalEstimate:
        value = float(self.distribution.quantile(probability))
        thresholds = self._choose_thresholds(value)
        cdf_low, cdf_high = self._sum_bounds(
            lambda component: component.bound_cdf(thresholds, self._center)
        )
        target = probability * (1 - 64 * EPSILON)
        # Cantelli's inequality bounds the quantile by the first two moments.
        moments = self._moments
        factor = math.sqrt((1 - probability) / probability)
        std = math.sqrt(moments.high.variance)
        cantelli_low = moments.low.mean - std * factor
        cantelli_high = moments.high.mean + std / factor if factor else math.inf
        low = thresholds[cdf_high < target].max(initial=cantelli_low)
        high = thresholds[cdf_low >= target].min(initial=cantelli_high)
        return IntervalEstimate.from_bounds(
            value, max(low, self._min_return), high
        ).collapse_if_exact(self._std)

    @functools.cached_property
    def _moments(self) -> StatisticsWithBounds:
        if len(self._policy_returns) == 1 and self._policy_returns[0].markov_moments:
            return StatisticsWithBounds.from_bounds(*self._policy_returns[0].markov_moments)
        by_policy = map_in_threads(self._bound_centered_moments, self._policy_returns)
        low, high = self._weights @ np.swapaxes(by_policy, 0, 1)
        variance_low = max(low[1] - max(low[0] ** 2, high[0] ** 2), 0)
        rounding = EPSILON * abs(self._center)
        mean = IntervalEstimate.from_bounds(
            self._center, self._center + low[0] - rounding, self._center + high[0] + rounding
        )
        variance = IntervalEstimate.from_bounds(self._std**2, variance_low, high[1])
        return StatisticsWithBounds.from_bounds(*zip(mean, variance, strict=True))

    @property
    def _std(self) -> float:
        return float(self.distribution.std)

    @functools.cached_property
    def _min_return(self) -> float:
        return min(returns.min_return for returns in self._policy_returns)

    def _list_components(self) -> list[tuple[float, Component]]:
        """Return the components of all policies, with the weights of their policies."""
        return [
            (weight, component)
            for weight, returns in zip(self._weights, self._policy_returns, strict=True)
            for component in returns.components
        ]

    def _sum_bounds(self, bound_integral: Callable[[Component], Bounds]) -> Bounds:
        terms = [
            weight * np.array(bound_integral(component))
            for weight, component in self._list_components()
        ]
        return Bounds(*np.sum(terms, axis=0))

    def _bound_centered_moments(self, returns: PolicyReturn) -> np.ndarray:
        """Return the lower and the upper bounds on E (G − center) and E (G − center)²."""
        if returns.markov_moments is None:
            return returns.bound_component_moments(self._center)
        _, low, high = returns.markov_moments
        min_deviation = low.mean - self._center
        max_deviation = high.mean - self._center
        min_square = low.variance + np.clip(0, min_deviation, max_deviation) ** 2
        max_square = high.variance + max(-min_deviation, max_deviation) ** 2
        return np.array(
            [
                [min_deviation, min_square * (1 - 8 * EPSILON)],
                [max_deviation, max_square * (1 + 8 * EPSILON)],
            ]
        )

    def _bound_semivariance(self) -> tuple[float, float]:
        low, high = self._sum_bounds(lambda component: component.bound_moments(self._center))
        max_variance = self._moments.high.variance
        if max_variance == 0:
            return 0.0, 0.0
        # Moving the center to the true mean changes the square root by at most that distance.
        # Entry 0 bounds E (G − center), and entry 2 bounds E (center − G)₊².
        shift = max(-low[0], high[0])
        lower = max(math.sqrt(max(low[2], 0)) - shift, 0) ** 2
        return lower, min((math.sqrt(high[2]) + shift) ** 2, max_variance * (1 + 1e-9))

    def _bound_cvar(self, tail: float) -> tuple[float, float]:
        """Bound CVaR as the maximum over thresholds ν of the concave ν − E (ν − G)₊ / `tail`."""
        thresholds = self._choose_thresholds(float(self.distribution.quantile(tail)))
        low, high = self._sum_bounds(
            lambda component: component.bound_shortfall(thresholds, self._center)
        )
        rounding = EPSILON * (np.abs(thresholds) + high / tail)
        bounds = Bounds(thresholds - high / tail - rounding, thresholds - low / tail + rounding)
        upper = min(bound_concave_maximum(thresholds, bounds), self._moments.high.mean)
        return max(bounds.low.max(), self._min_return), upper

    def _bound_probability_below(self, level: float) -> IntervalEstimate:
        thresholds = self._choose_thresholds(level)
        total = np.zeros(2)
        for weight, returns in zip(self._weights, self._policy_returns, strict=True):
            can_fall_below = returns.min_frontier_return < level - EPSILON * abs(level)
            for component in returns.components:
                if can_fall_below or isinstance(component, KnownReturns):
                    bounds = component.bound_probability_below(level, thresholds, self._center)
                    total += weight * np.array(bounds)
        value = float(Chance(level)(self.distribution))
        low, high = np.minimum(total, 1)
        return IntervalEstimate.from_bounds(value, low, high).collapse_square_if_exact(0.0)

    def _bound_entropic(self, aversion: float, max_steps: int) -> tuple[float, float]:
        low, high = np.transpose(
            [returns.bound_entropic(aversion, max_steps) for returns in self._policy_returns]
        )
        if len(self._policy_returns) == 1:
            return low[0], high[0]
        return bound_atom_entropic(low, high, self._weights, aversion)

    def _bound_evar(self, measure: EVaR) -> tuple[float, float]:
        """Bound EVaR, which lies between the lowest return and CVaR."""
        log_tail = math.log(measure.tail)
        scale = self._std or math.sqrt(self._moments.high.variance)
        lower = self._min_return
        upper = self._estimate_measure(CVaR(measure.tail)).high
        if not scale or lower >= upper - 4 * EPSILON * abs(upper):
            return lower, upper
        if not all(returns.is_enumerated for returns in self._policy_returns):
            # Every β costs a recursion, so first try the best β for the estimated distribution.
            aversion = float(measure.anchor(self.distribution)[0])
            entropic_low, _ = self._bound_entropic(aversion, MAX_ENTROPIC_STEPS)
            lower = max(entropic_low + log_tail / aversion, lower)
            if self._is_adaptive and math.isfinite(lower):
                return lower, upper
            if not self._is_adaptive:
                # By Jensen's inequality the contracted distribution has the higher EVaR.
                values, masses = self.distribution
                values = values + 1e-9 * scale + 1e-14 * np.abs(values)
                bound_contracted = functools.partial(bound_atom_entropic, values, values, masses)
                _, contracted_high = _search_evar_bounds(bound_contracted, log_tail, scale)
                upper = min(upper, contracted_high)
                if upper - lower < EVAR_TOLERANCE * scale:
                    return lower, upper
        bound_entropic = functools.partial(self._bound_entropic, max_steps=MAX_SEARCH_STEPS)
        low, high = _search_evar_bounds(bound_entropic, log_tail, scale)
        return max(low, lower), min(high, upper)

    def _choose_thresholds(self, origin: float) -> np.ndarray:
        """Return ascending thresholds around `origin`, including `origin` itself."""
        if self._is_adaptive:
            robust_scale = fit_robust_grid(self.distribution).scale
            scale = robust_scale if 0 < OUTLIER_RATIO * robust_scale < self._std else self._std
            return np.unique(origin + scale * ADAPTIVE_OFFSETS)
        distances = np.abs(self.distribution.values - origin)
        max_std = self._moments.high.variance**0.5
        # The factor 4 is a safety margin, and 1e-100 keeps the offset positive.
        max_offset = 4 * max(distances.max(), abs(origin), max_std, 1e-100)
        min_distance = distances[distances > 0].min(initial=max_offset)
        min_offset = EPSILON * (abs(origin) or min_distance)
        offset_count = min(math.log(max_offset / min_offset, OFFSET_RATIO), MAX_OFFSETS)
        offsets = np.geomspace(min_offset, max_offset, math.ceil(offset_count))
        return np.unique(origin + np.r_[-offsets, 0, offsets])


def bound_expected_cost(model: Model, policy: AdaptivePolicy, name: str) -> IntervalEstimate | None:
    """Return the mean of the cost `name` if every path can be enumerated, and otherwise None."""
    policies, weights = split_mixture(policy)
    terms = []
    for component in policies:
        process = DecisionProcess(model, component)
        terms.append(
            enumerate_expected_cost(process, name, ENUMERATION_WORK_FRACTION * DEFAULT_WORK)
        )
        if terms[-1] is None:
            return None
    mean, error = (weights @ np.array(terms)).tolist()
    return IntervalEstimate(mean, mean - error, mean + error).collapse_if_exact(abs(mean))


def split_mixture(
    policy: TabularPolicy | AdaptivePolicy,
) -> tuple[Sequence[TabularPolicy | AdaptivePolicy], np.ndarray]:
    """Return the components of `policy` that have a positive probability, and the probabilities."""
    if isinstance(policy, TabularPolicy):
        return [policy], np.ones(1)
    indices = np.flatnonzero(policy.mixture_weights)
    return [policy.get_component(index) for index in indices], policy.mixture_weights[indices]


def _search_evar_bounds(
    bound_entropic: Callable[[float], tuple[float, float]], log_tail: float, scale: float
) -> tuple[float, float]:
    """Bound EVaR as the maximum over t = 1 / β of the entropic risk + t · `log_tail`.

    Any t gives a lower bound. The objective is concave in t, so the points that the search
    evaluates also give an upper bound.

    Args:
      bound_entropic: Returns the lower and the upper bound on the entropic risk at an aversion β.
      log_tail: The logarithm of EVaR's tail probability.
      scale: The standard deviation of the return.
    """
    objective_bounds: dict[float, np.ndarray] = {}

    def compute_lower_bound(log_temperature: float) -> float:
        temperature = math.exp(log_temperature)
        penalty = temperature * log_tail * (1 + EPSILON * np.array([4, -4]))
        objective_bounds[temperature] = np.add(bound_entropic(1 / temperature), penalty)
        return objective_bounds[temperature][0]

    low, high = np.log(scale * np.array(TEMPERATURE_RANGE))
    maximize_unimodal(compute_lower_bound, low, high, GOLDEN_SECTION_STEPS)
    temperatures = np.array(sorted(objective_bounds))
    bounds = Bounds(*np.transpose([objective_bounds[temperature] for temperature in temperatures]))
    return float(bounds.low.max()), bound_concave_maximum(temperatures, bounds, minimum=0.0)
