"""The mean and the variance under a policy, each with a checked bound on its error.

For approximate values v̂ with TD errors δ and the discount γ, the return is v̂(s₀) + Σ γᵗ δ_t. Its
variance Λ is that of a martingale, Λ(s) = E δ² + γ² E Λ(s′), up to the discounted sum of the
Bellman residuals E δ. Integer multiples of rounding errors include a safety factor.

This runs on the host. `differentiable_moments.py` solves the same equations in JAX. The two are
separate because these bounds need compensated arithmetic and data-dependent shapes.
"""

import collections
import dataclasses
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from jaxrisk.core.moments import Moments
from jaxrisk.envs.horizon import KnownModel, strip_horizon
from jaxrisk.planning import graph
from jaxrisk.planning.compensated import EPSILON, CompensatedFloat, add_exactly
from jaxrisk.planning.linear import UNDISCOUNTED, LinearSystem
from jaxrisk.planning.outcome_table import OutcomeTable, Residual
from jaxrisk.planning.recurrent import RecurrentStructure

ENDLESS_RETURN_PENALTY = 1e6
"""A non-terminating return gets the mean −ENDLESS_RETURN_PENALTY · (1 + max |finite mean|)."""


class BoundedMoments(NamedTuple):
    """Arrays with one entry for each state. The errors are infinite where a check failed."""

    mean: CompensatedFloat
    mean_error: np.ndarray
    variance: np.ndarray
    """Infinite where the discount is 1 and nonzero rewards may continue forever."""
    variance_error: np.ndarray
    """The error of `variance` as the solution of the variance's Bellman equation."""
    residual_square: np.ndarray
    """Bounds the squared effect of the mean's residuals on the standard deviation."""

    @classmethod
    def zeros(cls, state_count: int) -> Self:
        zeros = np.zeros(state_count)
        return cls(CompensatedFloat(zeros, zeros), zeros, zeros, zeros, zeros)

    @np.errstate(invalid="ignore")
    def to_intervals(self) -> tuple[Moments, Moments, Moments]:
        """Return the estimates, their lower bounds and their upper bounds."""
        mean = self.mean.high
        mean_error = self.mean_error + 2 * EPSILON * np.abs(mean)
        std_error = np.sqrt(self.residual_square)
        variance_error = self.variance_error + 8 * EPSILON * self.variance
        std_low = np.sqrt(np.fmax(self.variance - variance_error, 0)) - std_error
        std_high = np.sqrt(self.variance + variance_error) + std_error
        variance_low = np.maximum(std_low, 0) ** 2
        return (
            Moments(mean, np.where(variance_low > 0, self.variance, self.variance * 0)),
            Moments(mean - mean_error, variance_low),
            Moments(mean + mean_error, std_high**2),
        )


def bound_start_moments(problem: KnownModel, policy: np.ndarray) -> tuple[Moments, ...]:
    """Return the moments from the start, and their lower and upper bounds.

    Args:
      problem: The model.
      policy: Action probabilities, shape [times, states, actions]. The last time step also applies
        to all later ones.
    """
    start = OutcomeTable.from_start(strip_horizon(problem))
    stages = iterate_stages(problem, policy, start.next_state)
    initial_stage = collections.deque(stages, maxlen=1).pop()
    intervals = _back_up_moments(start, UNDISCOUNTED, initial_stage).to_intervals()
    return tuple(Moments(moments.mean[0], moments.variance[0]) for moments in intervals)


def bound_state_moments(problem: KnownModel, policy: np.ndarray) -> tuple[Moments, ...]:
    """Return the moments from every state, and their lower and upper bounds.

    The arguments are those of `bound_start_moments`. The arrays have the shape [times · states].
    For an undiscounted infinite-horizon return, states unreachable from the start get 0.
    """
    mdp = strip_horizon(problem)
    is_total_reward = mdp.discount == 1 and not (problem.horizon or problem.average)
    sources = OutcomeTable.from_start(mdp).next_state if is_total_reward else None
    stages = [stage.to_intervals() for stage in iterate_stages(problem, policy, sources)]
    # With a horizon, the slice drops the terminal stage.
    stages = stages[::-1][: problem.horizon]
    return tuple(Moments(*np.hstack(moments)) for moments in zip(*stages, strict=True))


def compute_state_values_by_time(problem: KnownModel, policy: np.ndarray) -> np.ndarray:
    """Return a policy's means, shape [times, states]. The last row also applies to later times.

    The arguments are those of `bound_start_moments`. Where rewards may continue forever at
    discount 1, the mean is a large negative penalty, so that dynamic programs avoid that state.
    """
    stages = [(stage.mean.high, stage.variance) for stage in iterate_stages(problem, policy)]
    means, variances = np.swapaxes(stages[::-1], 0, 1)
    penalty = ENDLESS_RETURN_PENALTY * (1 + np.abs(means).max())
    return np.where(np.isfinite(variances), means, -penalty)


def iterate_stages(
    problem: KnownModel, policy: np.ndarray, sources: np.ndarray | None = None
) -> Iterator[BoundedMoments]:
    """Yield the moments for each time step of `policy` or of the horizon, in reverse order.

    Args:
      problem: The model.
      policy: As for `bound_start_moments`.
      sources: State indices. Unless None, states unreachable from them get moments of 0.
    """
    table = OutcomeTable.from_mdp(strip_horizon(problem))
    if sources is not None:
        table = table.select_rows(policy.any(axis=0).ravel())
        table = table.select_outcomes(graph.find_reachable(table, sources)[table.state])
    discount = CompensatedFloat.from_float(problem.discount)
    chain = table.build_chain(policy[-1])
    if problem.horizon:
        moments = BoundedMoments.zeros(table.state_count)
    elif problem.average:
        moments = _solve_average(chain)
    else:
        moments = _solve_stationary(chain, discount)
    yield moments
    for time in reversed(range(problem.horizon or len(policy) - 1)):
        if time < len(policy) - 1 and not np.array_equal(policy[time], policy[time + 1]):
            chain = table.build_chain(policy[time])
        moments = _back_up_moments(chain, discount, moments)
        yield moments


@np.errstate(invalid="ignore")
def _back_up_moments(
    chain: OutcomeTable, discount: CompensatedFloat, next_moments: BoundedMoments
) -> BoundedMoments:
    """Apply one Bellman backup of `chain` to `next_moments`, the next time step's moments."""

    def expect_discounted(next_values: np.ndarray, power: int) -> np.ndarray:
        if not discount.high:
            return np.zeros(chain.state_count)
        return discount.high**power * chain.compute_expectation(next_values[chain.next_state])

    future_mean = expect_discounted(next_moments.mean.high, 1)
    approximate_mean = CompensatedFloat.from_float(
        chain.compute_expectation(chain.reward) + future_mean
    )
    residual = chain.compute_residual(chain.reward, discount, approximate_mean, next_moments.mean)
    mean_error = residual.error_bound + expect_discounted(next_moments.mean_error, 1)
    td_error = residual.td_error - residual.mean[chain.state]
    step_variance = chain.compute_expectation(chain.compute_mean_square(td_error))
    variance = step_variance + expect_discounted(next_moments.variance, 2)
    return BoundedMoments(
        add_exactly(approximate_mean.high, residual.mean),
        mean_error,
        variance,
        2 * chain.relative_error_bound * variance
        + expect_discounted(next_moments.variance_error, 2),
        _bound_residual_cost(chain, residual, residual.error_bound, mean_error)
        + expect_discounted(next_moments.residual_square, 2),
    )


@np.errstate(invalid="ignore", over="ignore")
def _solve_stationary(chain: OutcomeTable, discount: CompensatedFloat) -> BoundedMoments:
    """Return the moments of the infinite-horizon return from each state of `chain`."""
    is_endless = np.zeros(chain.state_count, bool)
    if discount.high:
        reaches_reward = graph.find_reward_reaching_states(chain)
    else:
        reaches_reward = chain.reduce_any_by_row(chain.has_reward)
    if discount.high == 1:
        can_terminate = graph.find_ancestors(chain, ~reaches_reward)
        is_endless = graph.find_ancestors(chain, ~can_terminate)
    chain = chain.select_rows(reaches_reward & ~is_endless)
    mean_system = LinearSystem(chain, discount)
    mean, residual = mean_system.solve(chain.reward)
    mean_error = mean_system.bound_error(residual)
    variance_system = mean_system
    if discount.high < 1:
        variance_system = LinearSystem(chain, discount.multiply(discount))
    variance, variance_residual = variance_system.solve(
        chain.compute_mean_square(residual.td_error)
    )
    residual_bound = np.abs(residual.mean) + residual.error_bound
    fields = (
        mean_error,
        np.maximum(variance.high, 0),
        variance_system.bound_error(variance_residual),
        variance_system.bound_total(
            _bound_residual_cost(chain, residual, residual_bound, mean_error)
        ),
    )
    return BoundedMoments(mean, *(np.where(is_endless, np.inf, field) for field in fields))


@np.errstate(invalid="ignore")
def _solve_average(chain: OutcomeTable) -> BoundedMoments:
    """Return the long-run mean (the gain) and variance of the per-step reward from each state."""
    structure = RecurrentStructure(chain)
    gain, gain_error = structure.compute_gain(chain.reward)
    # The law of total variance: the variance within classes plus the variance of their gains.
    deviation = chain.reward - gain[chain.state]
    within_variance, within_error = structure.compute_gain(chain.compute_mean_square(deviation))
    transient = chain.select_rows(structure.labels < 0)
    is_recurrent = structure.labels[transient.next_state] >= 0
    absorption = dataclasses.replace(
        transient,
        reward=gain[transient.next_state] * is_recurrent,
        noise_variance=0 * transient.noise_variance,
    )
    between_classes = _solve_stationary(absorption, UNDISCOUNTED)
    gain_square, gain_square_error = structure.compute_gain(gain_error[chain.state] ** 2)
    return BoundedMoments(
        CompensatedFloat.from_float(gain),
        gain_error,
        np.maximum(within_variance, 0) + between_classes.variance,
        within_error + between_classes.variance_error,
        4 * (gain_square + gain_square_error) + 2 * between_classes.residual_square,
    )


def _bound_residual_cost(
    chain: OutcomeTable, residual: Residual, residual_bound: np.ndarray, mean_error: np.ndarray
) -> np.ndarray:
    """Return the cost whose γ²-discounted sum is `BoundedMoments.residual_square`.

    With g = `residual_bound`, E (Σ γᵗ g)² is at most the sum of 2 g · `mean_error`. The square
    root of that sum counts twice: once in the return, and once in the TD errors, whose mean is not
    exactly 0. Adding the rounding error of the TD errors by (a + b)² ≤ 2a² + 2b² gives the
    coefficients 2 · 2² · 2 = 16 and 2.
    """
    return 16 * residual_bound * mean_error + 2 * chain.compute_expectation(residual.td_rounding**2)
