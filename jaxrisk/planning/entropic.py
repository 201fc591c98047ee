"""Optimal policies for the entropic risk and EVaR (Hau, Petrik and Ghavamzadeh 2023).

The entropic risk of the return G is −log(E exp(−βG)) / β, for the risk aversion β. With the
discount γ, it satisfies a Bellman equation whose aversion at time t is βγᵗ. The optimal policy
therefore depends on the time, but not on the accumulated return, and backward induction finds it.
EVaR is the maximum over β of the entropic risk plus log(tail) / β, so it adds an outer search.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrisk.core.precision import call_in_float64
from jaxrisk.envs.horizon import KnownModel, strip_horizon
from jaxrisk.envs.tabular import TabularMDP
from jaxrisk.measures.entropic import compute_log_mean_exp
from jaxrisk.planning.backward_induction import StageSchedule, scan_backward_induction
from jaxrisk.planning.bounded_moments import compute_state_values_by_time
from jaxrisk.planning.entropic_bounds import back_up_entropic
from jaxrisk.planning.golden_section import maximize_unimodal
from jaxrisk.planning.outcome_table import OutcomeTable
from jaxrisk.planning.total_entropic import optimize_total_entropic

TRUNCATION_WEIGHT = 1e-6
"""The induction is truncated once γᵗ falls below this value."""
MIN_SCALED_AVERSION = 1e-3
MAX_SCALED_AVERSION = 1e6
"""The EVaR search covers β from MIN_SCALED_AVERSION / max_scale to this value / min_scale."""
AVERSIONS_PER_DECADE = 3
MAX_PEAKS = 3
"""The number of local maxima on the grid of aversions that the EVaR search refines."""
REFINEMENT_STEPS = 8
"""Golden-section steps for each local maximum. They locate β to about 2%."""
MIN_OBJECTIVE = -1e100
"""Replaces an objective of −∞, so that the grid always has a local maximum."""
MIN_DISCOUNTED_AVERSION = 1e-100
"""A floor on βγᵗ, which the backup divides by and which could otherwise underflow to 0."""


class EntropicProgram:
    """The dynamic program that maximizes the entropic risk of a known model.

    Args:
      problem: The model, with or without a horizon.
      policy: The probabilities [times · states, actions] that apply after the last stage of the
        program. The solvers pass the risk-neutral optimum.
    """

    def __init__(self, problem: KnownModel, policy: np.ndarray) -> None:
        self._mdp = strip_horizon(problem)
        self._is_stationary = problem.discount == 1 and not problem.horizon
        stages = StageSchedule.from_problem(problem, policy, TRUNCATION_WEIGHT)
        self._stages = stages
        means = compute_state_values_by_time(problem, stages.default_policy)
        self._final_values = means[
            min(stages.decision_count + stages.lookahead_count, len(means) - 1)
        ]

    def solve_entropic(self, aversion: float) -> np.ndarray:
        """Return the optimal policy's probabilities, with shape [times · states, actions]."""
        stages = self._stages
        action_count = self._mdp.action_mask.shape[1]
        _, actions = self._solve(aversion)
        probabilities = np.eye(action_count)[actions]
        if not self._is_stationary:
            probabilities = np.concatenate(
                [probabilities, stages.get_default_policy([stages.decision_count])]
            )
        # The last time's policy applies at all later times, so trailing copies are redundant.
        differing_times = np.flatnonzero((probabilities != probabilities[-1]).any(axis=(1, 2)))
        time_count = differing_times.max(initial=-1) + 2  # Includes one copy of the last policy.
        return probabilities[:time_count].reshape(-1, action_count)

    def solve_evar(self, tail: float, min_scale: float, max_scale: float) -> list[np.ndarray]:
        """Return the optimal policy at the highest local maxima of EVaR's objective over β.

        The objective is unimodal for a fixed policy, but its maximum over policies is not. A grid
        therefore locates the local maxima, and a golden-section search refines the highest ones.

        Args:
          tail: EVaR's tail probability.
          min_scale: The smallest scale of returns to resolve. It sets the largest β.
          max_scale: The largest scale of returns to resolve. It sets the smallest β.
        """

        @functools.cache
        def compute_objective(log_temperature: float) -> float:
            aversion = math.exp(-log_temperature)
            risk, _ = self._solve(aversion)
            return max(risk + math.log(tail) / aversion, MIN_OBJECTIVE)

        grid_start = -math.log(MIN_SCALED_AVERSION / max_scale)
        grid_end = -math.log(MAX_SCALED_AVERSION / min_scale)
        decade_count = (grid_start - grid_end) / math.log(10)
        point_count = 1 + math.ceil(decade_count * AVERSIONS_PER_DECADE)
        grid = np.linspace(grid_start, grid_end, point_count)
        values = np.array([compute_objective(point) for point in grid])
        padded = np.pad(values, 1, constant_values=-np.inf)
        peaks = np.flatnonzero((values > padded[:-2]) & (values >= padded[2:]))
        policies = []
        for peak in peaks[np.argsort(-values[peaks])][:MAX_PEAKS]:
            high, low = grid.take([peak - 1, peak + 1], mode="clip")
            best = maximize_unimodal(compute_objective, low, high, REFINEMENT_STEPS, grid[peak])
            policies.append(self.solve_entropic(math.exp(-best)))
        return policies

    def _solve(self, aversion: float) -> tuple[float, np.ndarray]:
        """Return the optimal entropic risk, and the actions [times, states] that attain it."""
        risk, actions = call_in_float64(
            _run_backward_induction, self._mdp, self._final_values, aversion, *self._stages
        )
        if not self._is_stationary:
            return float(risk), actions
        # A finite number of stages misses the unbounded tail of an undiscounted return.
        initial_actions = [self._stages.default_policy[0].argmax(axis=1), actions[0]]
        risks, actions = optimize_total_entropic(self._mdp, aversion, initial_actions)
        start = OutcomeTable.from_start(self._mdp)
        return float(back_up_entropic(start, risks, aversion).value[0]), actions[None]


@functools.partial(jax.jit, static_argnames=("decision_count", "lookahead_count"))
def _run_backward_induction(
    mdp: TabularMDP,
    final_values: Array,
    aversion: float,
    default_policy: Array,
    decision_count: int,
    lookahead_count: int,
) -> tuple[Array, Array]:
    """Return the optimal risk and actions. The last three arguments come from `StageSchedule`."""

    def compute_step_aversion(time: Array) -> Array:
        return jnp.maximum(aversion * mdp.discount**time, MIN_DISCOUNTED_AVERSION)

    def compute_q(next_values: Array, time: Array) -> Array:
        step_aversion = compute_step_aversion(time)
        values = mdp.reward + mdp.discount * next_values[mdp.next_state]
        if mdp.reward_noise is not None:
            # Gaussian noise of variance σ² lowers the entropic risk by aversion · σ² / 2.
            values -= step_aversion * mdp.reward_noise**2 / 2
        pair_count = mdp.action_mask.size
        q = _compute_segment_risks(values, mdp.probability, mdp.pair, pair_count, step_aversion)
        return q.reshape(mdp.action_mask.shape)

    def compute_policy_values(q: Array, policy: Array, time: Array) -> Array:
        state = jnp.arange(q.size) // q.shape[1]
        # An action of probability 0 must not become the minimum that shifts the exponents.
        max_q = jnp.max(q, axis=1, keepdims=True, where=policy > 0, initial=-jnp.inf)
        q = jnp.where(policy > 0, q, max_q)
        step_aversion = compute_step_aversion(time)
        return _compute_segment_risks(q.ravel(), policy.ravel(), state, len(q), step_aversion)

    initial_values, actions = scan_backward_induction(
        compute_q,
        compute_policy_values,
        final_values,
        mdp.action_mask,
        default_policy,
        decision_count,
        lookahead_count,
    )
    start_values = initial_values[mdp.start_state]
    segment = jnp.zeros_like(mdp.start_state)
    risks = _compute_segment_risks(start_values, mdp.start_probability, segment, 1, aversion)
    return risks[0], actions


def _compute_segment_risks(
    values: Array,
    probabilities: Array | np.ndarray,
    segment: Array | np.ndarray,
    segment_count: int,
    aversion: Array | float,
) -> Array:
    """Compute the entropic risk of every segment of outcomes. `segment` must be sorted."""
    minimum = jax.ops.segment_min(values, segment, segment_count, indices_are_sorted=True)
    exponent = aversion * (minimum[segment] - values)
    terms = probabilities[:, None] * jnp.stack([jnp.exp(exponent), jnp.expm1(exponent)], axis=1)
    sums = jax.ops.segment_sum(terms, segment, segment_count, indices_are_sorted=True)
    mean_exp, mean_expm1 = sums.T
    return minimum - compute_log_mean_exp(mean_exp, mean_expm1) / aversion
