"""Differentiable linear systems and reachability over a Markov chain, in JAX."""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import lu_factor, lu_solve
from jax.scipy.sparse.linalg import bicgstab
from jaxtyping import Array, ArrayLike, Bool, Float

MAX_DENSE_STATES = 512
"""Larger systems are solved iteratively, in memory and time proportional to the outcomes."""
MIN_TOLERANCE = {"float64": 1e-13, "float32": 2e-6}
"""The residual that rounding allows, relative to the solution."""
MAX_ROUNDS = 200
MAX_KRYLOV_ROUNDS = 4
"""Later rounds always include fixed-point iteration."""
STEPS_PER_ROUND = 50

StateValues = Float[Array, " states"]
StateMask = Bool[Array, " states"]


class MarkovChain(NamedTuple):
    """A sparse transition matrix.

    Attributes:
      state: The source state of each outcome, shape [outcomes].
      next_state: The successor of each outcome, shape [outcomes].
      probability: The probability of each outcome in its source state, shape [outcomes].
      state_count: The number of states.
    """

    state: Array
    next_state: Array
    probability: Array
    state_count: int

    def compute_expectation(self, outcome_values: Float[Array, " outcomes"]) -> StateValues:
        """Return the expectation of `outcome_values` in each state."""
        return jax.ops.segment_sum(self.probability * outcome_values, self.state, self.state_count)

    def build_matrix(self, discount: ArrayLike) -> Float[Array, "states states"]:
        """Return I − `discount` · P, for the transition matrix P."""
        entries = -self.probability * discount
        return jnp.eye(self.state_count).at[self.state, self.next_state].add(entries)

    def solve_values(self, reward: StateValues, discount: ArrayLike) -> StateValues:
        """Solve v = reward + discount · E v(s′). The result is NaN if the solver fails."""
        if self.state_count <= MAX_DENSE_STATES:
            return jnp.linalg.solve(self.build_matrix(discount), reward)
        system = BellmanSystem(self, discount)
        return lax.custom_linear_solve(
            system.multiply,
            reward,
            solve=lambda _, target: system.solve_values(target, target, 0.0),
            transpose_solve=lambda _, target: system.solve_visits(target, target, 0.0),
        )

    def max_over_reachable(self, values: Array) -> Array:
        """Return the maximum of `values` over the states reachable from each state.

        A state is reachable from itself. For a mask, the result marks the states that can reach it.
        """
        successor = jnp.where(self.probability > 0, self.next_state, self.state)

        def propagate_maximum(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            maximum, _ = carry
            updated = maximum.at[self.state].max(maximum[successor])
            return updated, jnp.any(updated != maximum)

        initial = values, jnp.bool(True)
        maximum, _ = lax.while_loop(lambda carry: carry[1], propagate_maximum, initial)
        return maximum

    def find_reachable(self, source_mask: StateMask) -> StateMask:
        """Return a mask of the states with a path from `source_mask`, the sources included."""
        return self.reverse().max_over_reachable(source_mask)

    def reverse(self) -> Self:
        """Return the transposed matrix."""
        return self._replace(state=self.next_state, next_state=self.state)

    def select_states(self, state_mask: StateMask) -> Self:
        """Return the chain that terminates in every state outside `state_mask`."""
        return self._replace(probability=self.probability * state_mask[self.state])


class BellmanSystem(NamedTuple):
    """The linear system (I − `discount` · P) x = b for the transition matrix P of `chain`.

    A large system is solved iteratively, from `initial` and until the residual relative to the
    solution is within `tolerance` or `MIN_TOLERANCE`. The result is NaN if that fails. A small one
    is solved directly. Neither method is differentiable; see `MarkovChain.solve_values`.
    """

    chain: MarkovChain
    discount: ArrayLike
    factors: tuple[Array, Array] | None = None

    @classmethod
    def from_chain(cls, chain: MarkovChain, discount: ArrayLike) -> Self:
        """Return the system, with its LU `factors` if it is small."""
        if chain.state_count > MAX_DENSE_STATES:
            return cls(chain, discount)
        return cls(chain, discount, lu_factor(chain.build_matrix(discount)))

    def multiply(self, values: StateValues) -> StateValues:
        """Return (I − `discount` · P) `values`."""
        chain = self.chain
        return values - self.discount * chain.compute_expectation(values[chain.next_state])

    def solve_values(
        self, reward: StateValues, initial: StateValues, tolerance: ArrayLike
    ) -> StateValues:
        """Return the expected discounted sum of `reward` from each state."""
        if self.factors is not None:
            return lu_solve(self.factors, reward)

        def compute_scale(magnitude: Array) -> Array:
            """Return the magnitude of each state and its successors, ignoring distant rewards."""
            return magnitude + jnp.abs(magnitude - self.multiply(magnitude))

        return _solve_iteratively(self.multiply, reward, initial, tolerance, compute_scale)

    def solve_visits(
        self, source: StateValues, initial: StateValues, tolerance: ArrayLike
    ) -> StateValues:
        """Return the expected discounted visits to each state from `source`, by the transpose."""
        if self.factors is not None:
            return lu_solve(self.factors, source, trans=1)
        transpose = self._replace(chain=self.chain.reverse())
        return _solve_iteratively(transpose.multiply, source, initial, tolerance, jnp.max)


def _solve_iteratively(
    matvec: Callable[[Array], Array],
    target: Array,
    initial: Array,
    tolerance: ArrayLike,
    compute_scale: Callable[[Array], Array],
) -> Array:
    """Solve `matvec(x) = target`, or return NaN after `MAX_ROUNDS` rounds.

    A round runs BiCGSTAB, which is fast but can break down. Unless that halves the residual,
    fixed-point iteration follows, which cannot. `compute_scale` maps |x| to the scale of residuals.
    """
    min_tolerance = MIN_TOLERANCE[target.dtype.name]
    tolerance = jnp.maximum(tolerance, min_tolerance)

    def measure_residual(solution: Array) -> tuple[Array, Array]:
        """Return the residual where it exceeds its limit, and the largest ratio of the two."""
        limit = tolerance * compute_scale(jnp.abs(solution))
        residual = target - matvec(solution)
        is_within = jnp.abs(residual) <= limit
        ratios = jnp.where(is_within, 0, jnp.abs(residual) / limit)
        return jnp.where(is_within, 0, residual), ratios.max()

    def should_continue(carry: tuple[Array, Array, Array, Array]) -> Array:
        _, _, ratio, round_count = carry
        return (ratio > 0) & (round_count < MAX_ROUNDS)

    def run_round(carry: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        solution, excess, ratio, round_count = carry
        reduction = jnp.maximum(1 / ratio, min_tolerance) / 4
        correction, _ = bicgstab(matvec, excess, tol=reduction, maxiter=STEPS_PER_ROUND)
        remaining = jnp.abs(excess - matvec(correction)).max() / jnp.abs(excess).max()
        solution = jnp.where(remaining < 1, solution + correction, solution)
        is_progressing = (remaining < 0.5) & (round_count < MAX_KRYLOV_ROUNDS)
        step_count = jnp.where(is_progressing, 0, STEPS_PER_ROUND)
        solution = lax.fori_loop(0, step_count, lambda _, x: x + target - matvec(x), solution)
        return solution, *measure_residual(solution), round_count + 1

    carry = initial, *measure_residual(initial), jnp.int32(0)
    solution, excess, _, _ = lax.while_loop(should_continue, run_round, carry)
    return jnp.where(excess.any(), jnp.nan, solution)
