"""Forward propagation of a known model's return distribution, as atoms on a grid.

An atom is a point mass on a state and an *expected total*: the accumulated return plus the mean of
the remainder (the discounted future rewards). After every step, the atoms in one grid cell are
merged in a way that preserves their mean.

The atoms are either *contracted* to that mean, or *dilated* to the cell's two edges. Under a
Markov policy the true return lies between the two results in the convex order, so contraction can
only lower a convex risk measure, and dilation can only raise it.

Work is counted in expanded outcomes: one for each atom and each transition that it can take.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from jaxrisk.envs.discounting import compute_effective_horizon
from jaxrisk.evaluation.decision_process import DecisionProcess, compute_offsets
from jaxrisk.evaluation.enumeration import DecayMonitor, Paths
from jaxrisk.planning.compensated import EPSILON
from jaxrisk.planning.discretization import DiscreteOutcomes
from jaxrisk.planning.ranges import expand_ranges

TRUNCATION_TOLERANCE = 1e-4
"""Propagation stops once the remainder's standard deviation is this fraction of the grid scale."""
MAX_CELL_DENSITY = 512.0
MIN_CELL_DENSITY = 2.0
"""Cells per unit of the grid's scale, near its center. Cells widen with their distance from it."""
MAX_STEP_WORK = 2e6
MAX_TOTAL_WORK = 1e9
STEP_OVERHEAD = 2e4
"""The fixed cost of one step, in outcomes."""
NOISE_TAIL_VARIANCE = 1e-13
"""Bounds the fraction of a Gaussian's variance that lies beyond the outermost bins."""
MIN_MASS = 1e-290
"""Atoms with less mass are dropped, before their products underflow."""


class TooLargeError(Exception):
    """The return of the model cannot be bounded within the work limits."""


class Grid(NamedTuple):
    """A grid whose cell edges are `center` + `scale` · sinh(k / density), for integers k."""

    center: float
    scale: float


class Atoms(NamedTuple):
    """Point masses on (state, expected total) pairs."""

    state: np.ndarray
    offset: np.ndarray
    """The expected total minus the grid's center."""
    mass: np.ndarray


class PropagationResult(NamedTuple):
    """The final atoms, in ascending order. Their total mass is that of the propagated paths."""

    values: np.ndarray
    masses: np.ndarray
    remainder_variance: np.ndarray
    """Bounds the variance of each atom's truncated remainder, whose mean is 0."""
    error: float
    """Bounds the root mean square effect of rounding, and of noise beyond the outermost bins."""


class AtomPropagator:
    """One forward pass over a grid, whose density adapts to the work budget.

    Args:
      process: The model and the policy.
      grid: The center and the scale of the grid.
      dilate: Whether to dilate the atoms of a cell. Otherwise they are contracted.
      work: The approximate number of outcomes that the pass may expand.
      allows_coarse: Whether to continue if even the coarsest grid exceeds that budget.
    """

    def __init__(
        self, process: DecisionProcess, grid: Grid, dilate: bool, work: float, allows_coarse: bool
    ) -> None:
        mdp = process.model.mdp
        self._process = process
        self._grid = grid
        self._dilate = dilate
        self._allows_coarse = allows_coarse
        horizon = compute_effective_horizon(process.model.problem, TRUNCATION_TOLERANCE)
        step_count = horizon if math.isfinite(horizon) else 100  # A nominal episode length.
        self._step_budget = min(work / step_count, MAX_STEP_WORK)
        max_noise_std = math.sqrt(process.support.noise_variance.max())
        # This count makes the bins of the reward noise about as wide as the cells.
        bin_count = math.sqrt(2 * max_noise_std / grid.scale * self._step_budget / len(mdp.pair))
        # The count is rounded down to an even number from 8 to 1,024.
        self._outcomes = DiscreteOutcomes.from_mdp(
            mdp, 2 * int(np.clip(bin_count / 2, 4, 512)), dilate
        )
        self._outcome_counts = np.bincount(self._outcomes.pair, minlength=mdp.action_mask.size)
        self._outcome_offsets = compute_offsets(self._outcome_counts)
        self._pair_noise_variance = process.support.compute_expectation(
            process.support.noise_variance
        )
        self._density = MAX_CELL_DENSITY
        self._total_work = 0.0
        self._total_noise_variance = 0.0

    def propagate(self, paths: Paths, start_time: int, truncate: bool) -> PropagationResult:
        """Propagate `paths` until their remainder is negligible.

        Args:
          paths: The paths at `start_time`.
          start_time: The time of the first step.
          truncate: Whether to truncate the whole remainder, without taking any step.

        Raises:
          TooLargeError: If a single step exceeds twice `MAX_STEP_WORK` on the coarsest grid,
            or exceeds its budget there without `allows_coarse`.
        """
        process = self._process
        center, scale = self._grid
        remainder = process.get_remainder(start_time)
        offset = paths.accumulated_return + remainder.mean[paths.state] - center
        atoms = Atoms(paths.state, offset, paths.mass)
        error = math.sqrt(paths.mass @ (paths.high - paths.low) ** 2)
        monitor = DecayMonitor()
        finished = []
        for time in itertools.count(start_time):
            remainder = process.get_remainder(time)
            bias = remainder.bias[atoms.state]
            is_adaptive = process.is_adaptive(time)[atoms.state]
            # An adaptive state's bias can be infinite, so it is capped at a large multiple of
            # `scale`. Its atoms give an estimate, not a bound.
            variance = np.minimum(bias, 1e6 * scale) ** 2 * is_adaptive
            variance += remainder.variance[atoms.state]
            rounding = 4 * EPSILON * (np.abs(atoms.offset) + np.abs(remainder.mean[atoms.state]))
            error += math.sqrt(atoms.mass @ rounding**2)
            # An atom is finished once its remainder is negligible relative to `scale`.
            is_active = variance > (1e-9 * scale) ** 2
            if truncate or not self._should_continue(time, atoms.mass @ variance, monitor):
                is_active[:] = False
            if time == start_time:
                error += math.sqrt(atoms.mass @ bias**2)
            is_done = ~is_active
            error += math.sqrt(atoms.mass[is_done] @ bias[is_done] ** 2)
            finished.append((atoms.offset[is_done], atoms.mass[is_done], variance[is_done]))
            if not is_active.any():
                break
            atoms = Atoms(*(column[is_active] for column in atoms))
            atoms, _ = self._merge_atoms(self._advance_atoms(atoms, time))
        error += math.sqrt(NOISE_TAIL_VARIANCE * self._total_noise_variance)
        error += 2 * EPSILON * abs(center) * math.sqrt(paths.mass.sum())
        offset, mass, variance = map(np.concatenate, zip(*finished, strict=True))
        self._density = MAX_CELL_DENSITY
        atoms = Atoms(np.zeros(len(mass), np.intp), offset, mass)
        atoms, variance = self._merge_atoms(atoms, variance)
        return PropagationResult(center + atoms.offset, atoms.mass, variance, error)

    def _should_continue(self, time: int, remainder_variance: float, monitor: DecayMonitor) -> bool:
        if not (TRUNCATION_TOLERANCE * self._grid.scale) ** 2 < remainder_variance < math.inf:
            return False
        steps_left = (MAX_TOTAL_WORK - self._total_work) / STEP_OVERHEAD
        if steps_left <= 0:
            return False
        if time <= self._process.last_time or self._process.model.problem.horizon:
            return True
        # Stop if the remaining steps would not reduce the variance tenfold.
        return not monitor.has_stalled(time, remainder_variance, steps_left, required_factor=10)

    def _advance_atoms(self, atoms: Atoms, time: int) -> Atoms:
        """Expand every outcome of every atom, after coarsening the grid to fit the step budget."""
        process = self._process
        outcomes = self._outcomes
        remainder_mean = process.get_remainder(time).mean
        while True:
            accumulated_return = self._grid.center + atoms.offset - remainder_mean[atoms.state]
            rows = process.get_policy_rows(atoms.state, time, accumulated_return)
            atom, pair, action_probability = process.expand_actions(atoms.state, rows)
            outcome_counts = self._outcome_counts[pair]
            work = outcome_counts.sum()
            if work <= 2 * self._step_budget or self._density == MIN_CELL_DENSITY:
                break
            self._coarsen_grid()
            atoms, _ = self._merge_atoms(atoms)
        self._total_work += work + STEP_OVERHEAD
        is_coarse = self._density == MIN_CELL_DENSITY and work > self._step_budget
        if work > 2 * MAX_STEP_WORK or (is_coarse and not self._allows_coarse):
            raise TooLargeError
        # The density changes only if the work leaves an empirical band around the budget.
        if work < self._step_budget / 2:
            self._density = min(2 * self._density, MAX_CELL_DENSITY)
        elif work > 1.4 * self._step_budget:
            self._coarsen_grid()
        weight = process.discount**time
        pair_mass = atoms.mass[atom] * action_probability
        self._total_noise_variance += weight**2 * (pair_mass @ self._pair_noise_variance[pair])
        action, outcome = expand_ranges(self._outcome_offsets[pair], outcome_counts)
        next_state = outcomes.next_state[outcome].astype(np.intp)
        next_mean = process.get_remainder(time + 1).mean[next_state]
        target = weight * outcomes.reward[outcome] + next_mean
        offset = (atoms.offset - remainder_mean[atoms.state])[atom][action] + target
        return Atoms(next_state, offset, pair_mass[action] * outcomes.probability[outcome])

    def _coarsen_grid(self) -> None:
        self._density = max(self._density / 2, MIN_CELL_DENSITY)

    def _merge_atoms(
        self, atoms: Atoms, variance: np.ndarray | None = None
    ) -> tuple[Atoms, np.ndarray]:
        """Merge the atoms of each (state, cell).

        Returns:
          The merged atoms, and the mean of `variance` over each one (1 if `variance` is None).
        """
        scale = self._grid.scale
        position = np.arcsinh(atoms.offset / scale)
        is_occupied = np.bincount(atoms.state) > 0
        states = np.flatnonzero(is_occupied)
        # This cap limits the size of the dense (state, cell) arrays below.
        max_cells = max(4 * self._step_budget, 2**16) / len(states)
        while self._density > MIN_CELL_DENSITY and np.ptp(position) * self._density > max_cells:
            self._coarsen_grid()
        cell = np.floor(position * self._density).astype(np.intp)
        min_cell = cell.min()
        edge_count = cell.max() - min_cell + 2
        bucket = (is_occupied.cumsum() - 1)[atoms.state] * edge_count + (cell - min_cell)
        bucket_count = len(states) * edge_count
        mass = np.bincount(bucket, atoms.mass, bucket_count)
        totals = [mass]
        if variance is not None:
            totals.append(np.bincount(bucket, atoms.mass * variance, bucket_count))
        nonempty = np.flatnonzero(mass > MIN_MASS)
        offset_totals = np.bincount(bucket, atoms.mass * atoms.offset, bucket_count)
        offset = offset_totals[nonempty] / mass[nonempty]
        if self._dilate:
            edges = scale * np.sinh((min_cell + np.arange(edge_count)) / self._density)
            index = nonempty % edge_count
            upper_fraction = np.clip((offset - edges[index]) / np.diff(edges)[index], 0, 1)
            for total in totals:
                upper = total[nonempty] * upper_fraction
                total[nonempty] *= 1 - upper_fraction
                total[nonempty + 1] += upper
            nonempty = np.flatnonzero(mass > MIN_MASS)
            offset = edges[nonempty % edge_count]
        merged = Atoms(states[nonempty // edge_count], offset, mass[nonempty])
        return merged, totals[-1][nonempty] / mass[nonempty]
