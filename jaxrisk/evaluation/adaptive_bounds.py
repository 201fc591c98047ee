"""Bounds for a policy that depends on the accumulated return, by backward induction.

Merging two paths changes the later actions of such a policy, so no forward pass gives a bound.
Instead, the expectation of an integrand φ of the return is bounded above, in every state, by a
piecewise linear function of the *expected total*: the accumulated return plus the mean of the
remainder (the discounted future rewards). A cell, the interval between two nodes, in which the
decision rule changes takes the larger of the rules' bounds. A lower bound is an upper bound for −φ.

Arrays of bounds have shape [states, nodes, 2 · integrands]: the upper bounds for the integrands φ,
followed by those for their negatives.
"""

import math

import numpy as np
from scipy import sparse

from jaxrisk.envs.discounting import compute_effective_horizon
from jaxrisk.evaluation.atoms import Grid, TooLargeError
from jaxrisk.evaluation.components import Component, compute_moment_integrands
from jaxrisk.evaluation.convexity import Bounds, bound_jensen_gap
from jaxrisk.evaluation.decision_process import DecisionProcess, DecisionRules, expand_outcomes
from jaxrisk.evaluation.enumeration import Paths
from jaxrisk.evaluation.piecewise_linear import RELATIVE_ROUNDING, LinearMesh, raise_chords
from jaxrisk.planning.outcome_table import OutcomeTable
from jaxrisk.planning.ranges import expand_ranges
from jaxrisk.policies.adaptive import AdaptivePolicy

MIN_NODES = 48
MIN_WORK_PER_NODE = 7000
"""Limits the nodes of a small model to about 2,000 with the default work."""
MAX_NOISY_NODES = 400
"""The limit under reward noise, whose convolution is quadratic in the number of nodes."""
MAX_WORK = 4e8
"""The maximum cost of one induction, in expanded outcomes (transitions of the model)."""
MAX_WORK_FACTOR = 2
NODE_OVERHEAD = 20
"""The cost of one node of one state, in outcomes."""
MARKOV_TRUNCATION_WEIGHT = 1e-3
ADAPTIVE_TRUNCATION_WEIGHT = 1e-7
"""The induction starts at the time t where `discount ** t` falls to one of these weights: the first
if the policy eventually becomes Markov, and otherwise the second."""
MAX_STEPS = 20_000
MAX_NOISE_DEVIATIONS = 40.0
"""A Gaussian's mass beyond this many standard deviations underflows."""


class AdaptiveBounds(Component):
    """The paths of an adaptive policy that the enumeration did not finish.

    Args:
      process: The model and the policy.
      frontier: The unfinished paths at `start_time`.
      start_time: The time at which the enumeration stopped.
      grid: The center and the scale of the nodes.
      work: The approximate cost of one induction, in outcomes. It sets the number of nodes.
      allows_coarse: Whether to accept a budget for far fewer than `MIN_NODES` nodes, which gives
        much wider intervals than a sample.

    Raises:
      TooLargeError: If an induction on `MIN_NODES` nodes costs more than `MAX_WORK` or, without
        `allows_coarse`, more than `MAX_WORK_FACTOR` times `work`.
    """

    def __init__(
        self,
        process: DecisionProcess,
        frontier: Paths,
        start_time: int,
        grid: Grid,
        work: float,
        allows_coarse: bool,
    ) -> None:
        self.mass = float(frontier.mass.sum())
        self._process = process
        self._start_time = start_time
        self._frontier = frontier
        remainder_mean = process.get_remainder(start_time).mean[frontier.state]
        self._expected_totals = frontier.accumulated_return + remainder_mean
        self._states = [np.unique(frontier.state)]
        """The states that are possible at every step from `start_time` onward."""
        radius = np.abs(self._expected_totals - grid.center).max()
        max_work = MAX_WORK if allows_coarse else MAX_WORK_FACTOR * work
        work_per_node = 0.0
        convolution_count = 0
        for time in range(start_time, self._choose_end_time()):
            states = self._states[-1]
            rules, table = self._build_step_table(time, states)
            self._states.append(np.unique(table.next_state))
            outcomes_per_rule = len(table.row) / len(rules.state)
            work_per_node += len(states) * (outcomes_per_rule + NODE_OVERHEAD)
            convolution_count += int(np.count_nonzero(np.unique(table.noise_variance)))
            max_noise_std = table.noise_variance.max() ** 0.5
            radius += np.abs(self._compute_discounted_td_errors(table, time)).max()
            radius += MAX_NOISE_DEVIATIONS * process.discount**time * max_noise_std
            if MIN_NODES * (work_per_node + MIN_NODES * convolution_count) > max_work:
                raise TooLargeError
            if process.model.terminal_mask[self._states[-1]].all():
                break
        self._end_time = start_time + len(self._states) - 1
        node_count = work / max(work_per_node, MIN_WORK_PER_NODE)
        if convolution_count:
            node_count = min(node_count, math.sqrt(work / convolution_count), MAX_NOISY_NODES)
        self._mesh = LinearMesh.from_grid(grid, int(max(node_count, MIN_NODES)), radius)
        self._probability_cache: dict[float, Bounds] = {}
        self._moment_cache: dict[float, Bounds] = {}
        self._shortfall_cache: dict[bytes, Bounds] = {}

    def bound_shortfall(self, thresholds: np.ndarray, center: float) -> Bounds:
        key = thresholds.tobytes()
        if key not in self._shortfall_cache:
            low, high = self._run_induction(self._build_final_bounds(thresholds, center))
            # The first three integrands are those of `bound_moments`.
            self._moment_cache[center] = Bounds(low[:3], high[:3])
            self._shortfall_cache[key] = Bounds(np.maximum(low[3:], 0), high[3:])
        return self._shortfall_cache[key]

    def bound_moments(self, center: float) -> Bounds:
        if center not in self._moment_cache:
            final_bounds = self._build_final_bounds(np.zeros(0), center)
            self._moment_cache[center] = self._run_induction(final_bounds)
        return self._moment_cache[center]

    @np.errstate(divide="ignore", invalid="ignore")
    def bound_probability_below(
        self, level: float, thresholds: np.ndarray, center: float
    ) -> Bounds:
        if level not in self._probability_cache:
            remainder = self._process.get_remainder(self._end_time)
            rms = (remainder.bias + np.sqrt(remainder.variance))[self._states[-1], None]

            def bound_crossing_probability(distance: np.ndarray) -> np.ndarray:
                """Bound P(|remainder − its mean| ≥ `distance`) by Chebyshev's inequality."""
                return np.where(distance > rms, (rms / distance) ** 2, 1)

            # The bound at a node must hold throughout both adjacent cells.
            padded_nodes = np.pad(self._mesh.nodes, 1, mode="edge")
            below = bound_crossing_probability(padded_nodes[:-2] - level)
            above = bound_crossing_probability(level - padded_nodes[2:])
            low, high = self._run_induction(np.stack([below, above - 1], axis=-1))
            self._probability_cache[level] = Bounds(*np.clip([low[0], high[0]], 0, self.mass))
        return self._probability_cache[level]

    def _choose_end_time(self) -> int:
        process = self._process
        becomes_markov = not process.is_adaptive(process.last_time).any()
        weight = MARKOV_TRUNCATION_WEIGHT if becomes_markov else ADAPTIVE_TRUNCATION_WEIGHT
        end_time = compute_effective_horizon(process.model.problem, weight)
        if becomes_markov:
            end_time = max(end_time if math.isfinite(end_time) else 0, process.last_time)
        elif math.isinf(end_time):
            # The probability of continuing at least halves every 2 · `max_duration` steps
            # (Markov's inequality), so it is at most 2⁻³² at this end time.
            end_time = self._start_time + 64 * process.max_duration
        return int(min(end_time, self._start_time + MAX_STEPS))

    def _build_step_table(
        self, time: int, states: np.ndarray
    ) -> tuple[DecisionRules, OutcomeTable]:
        """Return the rules of `states` at `time`, and a table with one row for each rule."""
        rules = self._process.get_rules(time)
        rules = rules.select(np.isin(rules.state, states))
        return rules, self._process.build_table(rules.state, rules.row)

    def _compute_discounted_td_errors(self, table: OutcomeTable, time: int) -> np.ndarray:
        """Return the change in the expected total that each outcome in `table` causes."""
        process = self._process
        next_mean = process.get_remainder(time + 1).mean[table.next_state]
        mean = process.get_remainder(time).mean[table.state]
        return process.discount**time * table.reward + next_mean - mean

    @np.errstate(invalid="ignore", over="ignore")
    def _run_induction(self, bounds: np.ndarray) -> Bounds:
        """Back up `bounds` from the end time, and integrate them over the frontier."""
        mesh = self._mesh
        frontier = self._frontier
        for step in reversed(range(len(self._states) - 1)):
            bounds = self._back_up_bounds(bounds, step)
        state = self._states[0].searchsorted(frontier.state)
        cell = mesh.find_cells(self._expected_totals)
        slopes = (np.diff(bounds, axis=1) / mesh.widths)[state, cell]
        by_path = bounds[state, cell] + slopes * (self._expected_totals - mesh.nodes[cell])[:, None]
        by_path += np.abs(slopes) * (frontier.high - frontier.low)[:, None]
        total = frontier.mass @ (by_path + RELATIVE_ROUNDING * np.abs(by_path))
        high, negated_low = np.split(np.where(np.isfinite(total), total, np.inf), 2)
        return Bounds(-negated_low, high)

    @np.errstate(invalid="ignore", over="ignore")
    def _build_final_bounds(self, thresholds: np.ndarray, center: float) -> np.ndarray:
        """Return the bounds at the end time.

        The integrands are those of `bound_moments`, and then a shortfall for each threshold. All
        are convex, so a chord bounds them above, and by Jensen's inequality a remainder of mean 0
        can only raise their expectations.
        """
        states = self._states[-1]
        widths = self._mesh.widths
        remainder = self._process.get_remainder(self._end_time)
        bias = remainder.bias[states, None, None]
        variance = remainder.variance[states, None, None]
        deviation = self._mesh.nodes[:, None] - center
        excess = self._mesh.nodes[:, None] - thresholds
        integrands = np.hstack([*compute_moment_integrands(deviation), np.maximum(-excess, 0)])

        def compute_node_errors(
            mean_error: np.ndarray, square_error: np.ndarray, shortfall_error: np.ndarray
        ) -> np.ndarray:
            """Return, for each node, the larger of the errors of the two adjacent cells."""
            shape = (len(states), len(widths))
            columns = [
                np.broadcast_to(mean_error, (*shape, 1)),
                np.broadcast_to(square_error, (*shape, 2)),
                np.broadcast_to(shortfall_error, (*shape, len(thresholds))),
            ]
            padded = np.pad(np.concatenate(columns, axis=-1), ((0, 0), (1, 1), (0, 0)))
            return np.maximum(padded[:, :-1], padded[:, 1:])

        max_deviation = np.maximum(-deviation[:-1], deviation[1:]) + np.sqrt(variance)
        square_bias = bias * (2 * max_deviation + bias)
        # The distance from a threshold to a cell is 0 for the cell that contains it.
        distance = np.maximum(np.maximum(excess[:-1], -excess[1:]), 0)
        jensen_gap = bound_jensen_gap(distance, variance)
        upper_error = compute_node_errors(bias, square_bias + variance, bias + jensen_gap)
        kink_gap = np.maximum(-excess[:-1] * excess[1:], 0) / widths
        # A chord exceeds a square by at most width² / 4, and a shortfall by at most `kink_gap`.
        lower_error = compute_node_errors(bias, square_bias + widths**2 / 4, bias + kink_gap)
        return np.concatenate([integrands + upper_error, lower_error - integrands], axis=-1)

    def _back_up_bounds(self, next_bounds: np.ndarray, step: int) -> np.ndarray:
        """Return the bounds at `step` from those at the next step."""
        mesh = self._mesh
        node_count = len(mesh.nodes)
        time = self._start_time + step
        states = self._states[step]
        rules, table = self._build_step_table(time, states)
        next_bounds, successor = self._add_reward_noise(next_bounds, table, step)
        next_concave = mesh.extract_concave(next_bounds)

        # A rule is evaluated at both nodes of every cell that its interval of returns overlaps.
        min_cell, max_cell = self._find_rule_cells(rules, time)
        rule, node = expand_ranges(min_cell, max_cell - min_cell + 2)
        point, outcome = expand_outcomes(table, rule)
        shift = self._compute_discounted_td_errors(table, time)[outcome]
        probability = table.probability[outcome]
        column_offsets = successor[outcome] * node_count
        row_offsets = np.append(0, table.outcome_counts[rule].cumsum())
        shape = (len(rule), len(next_bounds) * node_count)

        def compute_expectation(totals: np.ndarray, functions: np.ndarray) -> np.ndarray:
            """Return E `functions`(next state, total + shift) for every (rule, node) point."""
            next_totals = totals[point] + shift
            cell = mesh.find_cells(next_totals)
            upper = probability * ((next_totals - mesh.nodes[cell]) / mesh.widths[cell, 0])
            weights = np.column_stack([probability - upper, upper]).ravel()
            columns = (column_offsets + cell)[:, None] + np.arange(2)
            matrix = sparse.csr_array((weights, columns.ravel(), 2 * row_offsets), shape)
            return matrix @ functions.reshape(shape[1], -1)

        stacked = np.concatenate([next_bounds, next_concave], axis=-1)
        values, concave = np.split(compute_expectation(mesh.nodes[node], stacked), 2, axis=-1)
        midpoints = mesh.midpoints.take(node, mode="clip")
        midpoint_concave = compute_expectation(midpoints, next_concave)[:-1]
        rule_bounds = raise_chords(values, concave, midpoint_concave, rule[:-1] == rule[1:])

        # A node that several rules cover takes the maximum of their bounds.
        key = states.searchsorted(rules.state)[rule] * node_count + node
        order = np.argsort(key, kind="stable")
        bounds = rule_bounds[order[np.flatnonzero(np.diff(key[order], prepend=-1))]]
        duplicates = order[np.flatnonzero(np.diff(key[order]) == 0) + 1]
        np.maximum.at(bounds, key[duplicates], rule_bounds[duplicates])
        return bounds.reshape(len(states), node_count, -1)

    def _add_reward_noise(
        self, next_bounds: np.ndarray, table: OutcomeTable, step: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Convolve `next_bounds` with the reward noise of the outcomes in `table`.

        Returns:
          The bounds for every distinct (noise, next state), and each outcome's index into them.
        """
        successor = self._states[step + 1].searchsorted(table.next_state)
        if not table.noise_variance.any():
            return next_bounds, successor
        blocks: list[np.ndarray] = []
        weight = self._process.discount ** (self._start_time + step)
        for variance in np.unique(table.noise_variance):
            has_variance = table.noise_variance == variance
            states, index = np.unique(successor[has_variance], return_inverse=True)
            successor[has_variance] = sum(map(len, blocks)) + index
            block = next_bounds[states]
            if variance:
                std = max(weight * math.sqrt(variance), 1e-100)  # It is used as a divisor.
                block = self._mesh.convolve_gaussian(block, std)
            blocks.append(block)
        return np.concatenate(blocks), successor

    def _find_rule_cells(self, rules: DecisionRules, time: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the lowest and the highest cell in which each rule can apply."""
        policy = self._process.policy
        assert isinstance(policy, AdaptivePolicy)
        min_return = policy.get_level_start(rules.state, time, rules.level)
        start = min_return + self._process.get_remainder(time).mean[rules.state]
        is_last_rule = np.diff(rules.state, append=-1) != 0
        end = np.where(is_last_rule, np.inf, np.roll(start, -1))
        magnitude = np.abs(np.nan_to_num([min_return, start], neginf=0)).sum(axis=0)
        margin = RELATIVE_ROUNDING * magnitude
        mesh = self._mesh
        return mesh.find_cells(start - margin), mesh.find_cells(end + np.roll(margin, -1))
