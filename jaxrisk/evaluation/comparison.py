"""Compares policies on common random numbers, with intervals on the differences."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxrisk.core.concurrency import map_in_threads
from jaxrisk.core.devices import prefer_host
from jaxrisk.core.errors import InputError, prefix_errors
from jaxrisk.core.ranges import Positive, Seed
from jaxrisk.core.settings import validate_value
from jaxrisk.envs.model import Model
from jaxrisk.envs.protocol import Problem, check_has_return
from jaxrisk.evaluation.confidence_intervals import BOUND_DIRECTIONS, Z_95, estimate_mean
from jaxrisk.evaluation.empirical import EmpiricalReturnDistribution
from jaxrisk.evaluation.evaluate import UserPolicy, validate_policy
from jaxrisk.evaluation.policy_caller import build_calling_spec
from jaxrisk.evaluation.returns import IntervalEstimate
from jaxrisk.evaluation.sampling import MIN_EVALUATION_TRANSITIONS, sample_policy
from jaxrisk.measures import MEASURES, Measure
from jaxrisk.measures.registry import make_measure
from jaxrisk.objectives.parse import validate_measure_settings

Estimates = dict[str, IntervalEstimate]


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The result of `compare`. Every interval is a 95% confidence interval of its own.

    Attributes:
      baseline: The name of the first policy.
      measures: The estimates, by the names of the policy and of the measure.
      differences: Every other policy's measure minus the baseline's, by the same names.
      episodes: The number of episodes of each policy.
    """

    baseline: Any
    measures: dict[Any, Estimates]
    differences: dict[Any, Estimates]
    episodes: int


@prefer_host()
def compare(
    model: Model | Problem,
    policies: Mapping[Any, UserPolicy] | Sequence[UserPolicy],
    *,
    transitions: float = MIN_EVALUATION_TRANSITIONS,
    seed: int = 0,
    **settings: float | None,
) -> Comparison:
    """Simulate policies on the same random numbers, and estimate how their measures differ.

    Args:
      model: A model or a problem with a discount or a horizon.
      policies: Two or more policies as `distribution` takes them, by name. Those in a sequence are
        named by their indices. The first one is the baseline.
      transitions: The approximate size of each policy's sample.
      seed: The seed of the sample.
      **settings: Settings of measures, such as `tail`, as for `ReturnDistribution.measures`.

    Returns:
      Each policy's measures, and their differences from the baseline's.

    Raises:
      InputError: If an argument is invalid, or a policy's return cannot be measured.
    """
    model = Model.from_problem(model)
    check_has_return(model.problem)
    if isinstance(policies, Sequence) and not isinstance(policies, str):
        policies = dict(enumerate(policies))
    if not isinstance(policies, Mapping) or len(policies) < 2:
        raise InputError(f"policies must be a dict or a list of at least 2; got {policies!r}")
    settings = validate_measure_settings(settings)
    key = jax.random.key(validate_value("seed", Seed, seed))
    transitions = validate_value("transitions", Positive, transitions)

    specs = {}
    for name, policy in policies.items():
        with prefix_errors(f"policy {name!r}"):
            specs[name] = build_calling_spec(model.problem, validate_policy(model, policy))

    def sample_returns(name: Any) -> tuple[np.ndarray, float]:
        with prefix_errors(f"policy {name!r}"):
            sample = sample_policy(specs[name], key, transitions)
        return sample.returns, sample.build_distribution().value_error

    # Policies with shorter episodes get more of them. Only the common ones can be paired.
    samples = dict(zip(specs, map_in_threads(sample_returns, specs), strict=True))
    episode_count = min(len(returns) for returns, _ in samples.values())
    paired = {
        name: _PairedSample(returns[:episode_count], value_error)
        for name, (returns, value_error) in samples.items()
    }
    measures = {name: sample.measures(**settings) for name, sample in paired.items()}
    baseline, *others = paired
    differences = {
        name: {
            label: paired[name].subtract(paired[baseline], make_measure(label, settings))
            for label in measures[name]
            if label in MEASURES
        }
        for name in others
    }
    return Comparison(baseline, measures, differences, episode_count)


class _PairedSample(EmpiricalReturnDistribution):
    """An empirical distribution that keeps the order of its episodes."""

    def __init__(self, returns: np.ndarray, value_error: float) -> None:
        super().__init__(returns, value_error)
        self._returns = returns

    def subtract(self, other: "_PairedSample", measure: Measure) -> IntervalEstimate:
        """Estimate `measure` here minus in `other`, from the paired differences of its utility."""
        estimate = self.measure(measure)
        other_estimate = other.measure(measure)
        utilities = self._compute_utilities(measure) - other._compute_utilities(measure)
        interval = estimate_mean(utilities, Z_95) - utilities.mean()
        interval += estimate.value - other_estimate.value
        if measure.power == 1:
            interval += (self.value_error + other.value_error) * BOUND_DIRECTIONS
        value, low, high = interval.tolist()
        if not utilities.any() and (self._returns != other._returns).any():
            # Neither sample saw the event that the measure depends on, so pairing gains nothing.
            low = estimate.low - other_estimate.high
            high = estimate.high - other_estimate.low
        # A bound that a heavy tail invalidates for one policy is invalid for the difference.
        if math.isinf(estimate.low) or math.isinf(other_estimate.high):
            low = -math.inf
        if math.isinf(estimate.high) or math.isinf(other_estimate.low):
            high = math.inf
        return IntervalEstimate(value, low, high)

    def _compute_utilities(self, measure: Measure) -> np.ndarray:
        return measure.utility(self._returns, measure.anchor(self._two_tailed_distribution))
