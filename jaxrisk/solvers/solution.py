"""The result of `solve`, and of each point of `frontier`."""

import dataclasses
import math
from typing import NamedTuple, Self

from jaxrisk.core.types import Params
from jaxrisk.evaluation.costs import CostEstimates
from jaxrisk.evaluation.returns import IntervalEstimate, ReturnDistribution, StatisticsWithBounds
from jaxrisk.measures.registry import MOMENT_NAMES
from jaxrisk.objectives import Objective
from jaxrisk.objectives.costs import list_cost_labels
from jaxrisk.policies.trained import TrainedPolicy


class SolverStats(NamedTuple):
    """The work that a solution took.

    Attributes:
      algorithm: The learner's registered name, or None if the user passed an instance.
      runs: The number of runs started.
      diverged: The number of those runs whose values became NaN or infinite.
      transitions: The number of transitions simulated for training, selection and evaluation.
      backend: How and on which device the runs were trained, and why. None if there were no runs.
    """

    algorithm: str | None
    runs: int
    diverged: int
    transitions: int
    backend: str | None


@dataclasses.dataclass(frozen=True)
class Solution:
    """The best feasible policy found or, if there is none, the least infeasible one.

    Its statistics come from the model if that is known, and otherwise from episodes that were not
    used to select it.

    Attributes:
      policy: A `TabularPolicy`, an `AdaptivePolicy` or, for a simulator, a `TrainedNetworkPolicy`.
        If nothing better was found than `initial_policy`, it is that policy.
      params: The policy's parameters. For a dynamic program they are log-probabilities, or None
        if the objective has a tail measure. They are None for `initial_policy`.
      risk: The objective that was solved.
      statistics: The statistics that the objective depends on, with their intervals.
      neutral_statistics: The statistics of the risk-neutral policy, which is the exact optimum of
        a known tabular model, and otherwise the best policy found.
      optimal: Whether a checked bound proves that no policy is better.
      stats: The work that the solver did.
      returns: The return distribution, or None if no tail measure was requested.
      measures: The measures of that distribution, by name.
      upper_bound: No policy that satisfies the constraints has a higher `objective`, whatever it
        observes. It is −∞ if no policy satisfies them, and None for a simulator.
      costs: The estimates of the problem's costs, as `evaluate_costs` returns them.
      cost_episodes: The number of episodes that were sampled for them, or 0.
      multipliers: By the setting of every bound, such as "max_cost.fuel": how much `objective`
        gains per unit by which that bound is relaxed. It is NaN if the solver has no estimate.
      neutral_policy: The risk-neutral policy, or None if the mean has no bound.
    """

    policy: TrainedPolicy
    params: Params = dataclasses.field(repr=False)
    risk: Objective
    statistics: StatisticsWithBounds
    neutral_statistics: StatisticsWithBounds
    optimal: bool
    stats: SolverStats
    returns: ReturnDistribution | None = dataclasses.field(default=None, repr=False)
    measures: dict[str, IntervalEstimate] = dataclasses.field(default_factory=dict)
    upper_bound: float | None = None
    costs: CostEstimates = dataclasses.field(default_factory=dict)
    cost_episodes: int = 0
    multipliers: dict[str, float] = dataclasses.field(default_factory=dict)
    neutral_policy: TrainedPolicy | None = dataclasses.field(default=None, repr=False)

    @property
    def mean(self) -> float:
        """The mean of the return."""
        return float(self.statistics.value.mean)

    @property
    def variance(self) -> float:
        """The variance of the return."""
        return float(self.statistics.value.variance)

    @property
    def mean_interval(self) -> tuple[float, float]:
        """Bounds on the mean: guaranteed for a known model, and with 95% confidence otherwise."""
        return self.get_estimate("mean")[1:]

    @property
    def variance_interval(self) -> tuple[float, float]:
        """Bounds on the variance, as for `mean_interval`."""
        return self.get_estimate("variance")[1:]

    @property
    def objective(self) -> float:
        """The value of the optimized measure, negated if it was minimized."""
        return float(self.risk.compute_value(self.statistics.value))

    @property
    def feasible(self) -> bool:
        """Whether the whole interval of each constrained measure satisfies its bound."""
        return bool(self.risk.is_feasible(self.statistics.low, self.statistics.high))

    @property
    def gap(self) -> float | None:
        """`upper_bound` minus the lower end of the interval of `objective`.

        It is None without a feasible policy or a known model.
        """
        if self.upper_bound is None or not self.feasible:
            return None
        lowest = min(map(self.risk.compute_value, (self.statistics.low, self.statistics.high)))
        return max(self.upper_bound - float(lowest), 0.0)

    @property
    def proved_infeasible(self) -> bool:
        """Whether a checked bound proves that no policy satisfies the constraints."""
        return self.upper_bound == -math.inf

    @property
    def exact(self) -> bool:
        """Whether checked bounds put every statistic within 10⁻⁹ of its true value, relatively."""
        estimates = [*map(self.get_estimate, MOMENT_NAMES), *self.measures.values()]
        estimates += [estimate for cost in self.costs.values() for estimate in cost.values()]
        is_sampled = (
            self.statistics.episodes
            or self.cost_episodes
            or (self.returns and self.returns.episodes)
        )
        return not is_sampled and all(estimate.low == estimate.high for estimate in estimates)

    @property
    def neutral_mean(self) -> float:
        """The mean of the risk-neutral policy's return."""
        return float(self.neutral_statistics.value.mean)

    @property
    def neutral_variance(self) -> float:
        """The variance of the risk-neutral policy's return."""
        return float(self.neutral_statistics.value.variance)

    @property
    def mean_gap(self) -> float:
        """`neutral_mean` minus `mean`: the expected return that is given up to reduce risk."""
        return self.neutral_mean - self.mean

    def replace_neutral(self, other: Self) -> Self:
        """Return a copy with the risk-neutral policy of `other`, and its statistics."""
        return dataclasses.replace(
            self, neutral_statistics=other.neutral_statistics, neutral_policy=other.neutral_policy
        )

    def get_estimate(self, name: str) -> IntervalEstimate:
        """Return the estimate of "mean", "variance" or another measure, with its interval.

        Args:
          name: A moment, a key of `measures`, or a cost's label such as "cost_fuel_cvar".
        """
        if key := list_cost_labels(self.costs).get(name):
            return self.costs[key.cost_name][key.measure_name]
        return self.statistics.get_interval(name) if name in MOMENT_NAMES else self.measures[name]
