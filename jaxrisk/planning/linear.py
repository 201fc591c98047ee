"""A solver for v = E[r + γ v(s′)] over a Markov chain, with an error bound for each state.

v is the state value, r the reward and γ the discount. The method is iterative refinement: an
approximate solver computes corrections, and the residual is evaluated in compensated arithmetic.
No bound depends on that solver's accuracy, since each is verified against its residual.
"""

import functools
from collections.abc import Callable

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import LinearOperator, bicgstab, spilu

from jaxrisk.planning.compensated import EPSILON, CompensatedFloat
from jaxrisk.planning.graph import find_ancestors
from jaxrisk.planning.outcome_table import OutcomeTable, Residual

UNDISCOUNTED = CompensatedFloat.from_float(1.0)
MAX_DENSE_STATES = 512
"""Larger systems are solved iteratively, so that memory is proportional to the outcomes."""
MAX_ELIMINATION_STATES = 1024
"""Up to this size, state elimination is the final fallback for an ill-conditioned system."""
MAX_REFINEMENTS = 12
MAX_KRYLOV_STEPS = 300
MAX_FILL_FACTOR = 30
"""The maximum ratio of nonzeros in the incomplete LU factors to those in the matrix."""
UPPER_BOUND_ROUNDING_MARGIN = 3
"""Refinement converges to within 2 rounding errors, so 3 leaves residual + rounding ≤ 0."""

ApproximateSolver = Callable[[np.ndarray, float], np.ndarray]
"""Maps a right-hand side and a relative tolerance to a solution."""


class LinearSystem:
    """The Bellman equation of `chain`, which must be absorbing if `discount` is 1."""

    def __init__(self, chain: OutcomeTable, discount: CompensatedFloat) -> None:
        self.chain = chain
        self._discount = discount
        is_active = chain.outcome_counts > 0
        self._active = np.flatnonzero(is_active)
        size = len(self._active)
        index = is_active.cumsum() - 1
        is_internal = is_active[chain.next_state]
        is_off_diagonal = is_internal & (chain.next_state != chain.state)
        self._off_diagonal = sparse.csr_array(
            (
                discount.high * chain.probability[is_off_diagonal],
                (index[chain.state[is_off_diagonal]], index[chain.next_state[is_off_diagonal]]),
            ),
            shape=(size, size),
        )
        # The diagonal is a sum of outflows. 1 − γ P(s, s) loses precision if P(s, s) is near 1.
        discount_exit_rate = (1 - discount.high) - discount.low
        self._exit_rate = (
            discount_exit_rate
            + discount.high * chain.compute_expectation(~is_internal)[self._active]
        )
        self._diagonal = self._exit_rate + self._off_diagonal.sum(axis=1)
        # Solvers are built on first use, and each is the fallback for the previous one.
        builders: list[Callable[[], ApproximateSolver]]
        if size <= MAX_DENSE_STATES:
            builders = [self._build_lu_solver]
        else:
            builders = [self._build_krylov_solver, self._build_preconditioned_solver]
        if size <= MAX_ELIMINATION_STATES:
            builders.append(self._build_elimination_solver)
        self._solver_builders = [functools.cache(builder) for builder in builders]

    def solve(self, reward: np.ndarray) -> tuple[CompensatedFloat, Residual]:
        """Return the approximate values for a reward on each outcome, and their residual."""
        return self._refine_values(reward, np.zeros(self.chain.state_count), rounding_margin=0)

    def bound_error(self, residual: Residual) -> np.ndarray:
        """Bound the error of the values that have `residual`, in each state."""
        return self.bound_total(np.abs(residual.mean) + residual.error_bound)

    def bound_total(self, cost: np.ndarray) -> np.ndarray:
        """Bound the expected discounted sum of a nonnegative `cost` for each state visited.

        The bound is within a small factor of that sum, or infinite if its verification fails.
        """
        is_infinite = ~np.isfinite(cost)
        cost = np.where(is_infinite, 0, cost)
        values, residual = self._refine_values(
            cost[self.chain.state], cost, UPPER_BOUND_ROUNDING_MARGIN
        )
        return self._discard_unverified(values, residual, is_infinite).high * (1 + EPSILON)

    def bound_values(self, reward: np.ndarray) -> CompensatedFloat:
        """Return a tight upper bound on the values, which is infinite where verification fails."""
        zeros = np.zeros(self.chain.state_count)
        values, residual = self._refine_values(reward, zeros, UPPER_BOUND_ROUNDING_MARGIN)
        return self._discard_unverified(values, residual, np.zeros_like(zeros, bool))

    def _discard_unverified(
        self, values: CompensatedFloat, residual: Residual, is_infinite: np.ndarray
    ) -> CompensatedFloat:
        # A function that one Bellman backup does not increase is an upper bound on the solution.
        is_infinite = is_infinite | ~(residual.mean + residual.error_bound <= 0)
        if is_infinite.any():
            is_infinite = find_ancestors(self.chain, is_infinite)
        return values._replace(high=np.where(is_infinite, np.inf, values.high))

    @np.errstate(all="ignore")
    def _refine_values(
        self, reward: np.ndarray, margin: np.ndarray, rounding_margin: int
    ) -> tuple[CompensatedFloat, Residual]:
        """Iterate until the residual is near −(margin + rounding_margin · rounding) everywhere."""
        # A nonzero margin widens the convergence test, so less accurate corrections suffice.
        krylov_tolerance = 1e-3 if margin.any() else 1e-9
        margin = margin * (self.chain.outcome_counts > 0)
        while True:
            values = CompensatedFloat.from_float(np.zeros(self.chain.state_count))
            for remaining in reversed(range(MAX_REFINEMENTS + 1)):
                residual = self.chain.compute_residual(reward, self._discount, values, values)
                mismatch = residual.mean + margin + rounding_margin * residual.error_bound
                is_converged = np.abs(mismatch) <= margin + 2 * residual.error_bound
                if is_converged.all():
                    return values, residual
                if not remaining:
                    break
                # The solver's tolerance is relative to the norm of `target`, so zeroing the
                # converged states lets it resolve states with much smaller residuals.
                target = np.where(is_converged, 0, mismatch)[self._active]
                correction = np.zeros(self.chain.state_count)
                correction[self._active] = self._solver_builders[0]()(target, krylov_tolerance)
                if not np.isfinite(correction).all():
                    break
                values = values.add(correction)
            if len(self._solver_builders) == 1:
                return values, residual
            self._solver_builders.pop(0)

    def _build_lu_solver(self) -> ApproximateSolver:
        # The transpose is diagonally dominant by columns, so no rows are exchanged.
        matrix = np.diag(self._diagonal) - self._off_diagonal.toarray()
        factors, pivots, _ = linalg.lapack.dgetrf(matrix.T)
        return lambda target, _: linalg.lapack.dgetrs(factors, pivots, target, trans=1)[0]

    def _build_elimination_solver(self) -> ApproximateSolver:
        """Build an LU solver that uses no subtraction (Grassmann, Taksar and Heyman 1985)."""
        flows = np.column_stack([self._off_diagonal.toarray(), self._exit_rate])
        pivots = np.empty(len(flows))
        for state in range(len(flows)):
            trailing = slice(state + 1, None)
            pivots[state] = flows[state, trailing].sum()
            flows[trailing, state] /= pivots[state]
            flows[trailing, trailing] += flows[trailing, state, None] * flows[state, trailing]
        factors = -flows[:, :-1]
        np.fill_diagonal(factors, pivots)
        factors = np.asfortranarray(factors)
        identity_pivots = np.arange(len(factors), dtype=np.int32)
        return lambda target, _: linalg.lapack.dgetrs(factors, identity_pivots, target)[0]

    def _build_preconditioned_solver(self) -> ApproximateSolver:
        try:
            factors = spilu(
                self._scaled_matrix.tocsc(),
                drop_tol=0,
                fill_factor=MAX_FILL_FACTOR,
                diag_pivot_thresh=0,
            )
        except RuntimeError:  # The matrix is singular in float64.
            return lambda target, _: np.full_like(target, np.nan)
        return self._build_krylov_solver(
            LinearOperator(factors.shape, factors.solve, dtype=np.float64)
        )

    def _build_krylov_solver(
        self, preconditioner: LinearOperator | None = None
    ) -> ApproximateSolver:
        def solve(target: np.ndarray, tolerance: float) -> np.ndarray:
            target = target / self._diagonal
            scale = np.abs(target).max()
            target /= scale
            # BiCGSTAB can break down on a sparse initial residual. A few Jacobi steps fill it in.
            initial = target if preconditioner is None else preconditioner @ target
            for _ in range(4):
                initial = initial + target - self._scaled_matrix @ initial
            solution, status = bicgstab(
                self._scaled_matrix,
                target,
                initial,
                rtol=tolerance,
                maxiter=MAX_KRYLOV_STEPS,
                M=preconditioner,
            )
            has_stalled = status > 0 and preconditioner is None
            return solution * (np.nan if has_stalled else scale)

        return solve

    @functools.cached_property
    def _scaled_matrix(self) -> sparse.csr_array:
        transitions = sparse.diags_array(1 / self._diagonal) @ self._off_diagonal
        return sparse.csr_array(sparse.eye_array(len(self._diagonal)) - transitions)
