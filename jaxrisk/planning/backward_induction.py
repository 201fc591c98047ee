"""Compiled backward induction for risk-sensitive dynamic programs, with or without a horizon.

The caller supplies the backup, so the entropic and the expected-utility programs use one loop.
`bellman.py` has the host form, which needs no compilation.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float
from numpy.typing import ArrayLike

from jaxrisk.core.types import Numeric
from jaxrisk.envs.discounting import compute_effective_horizon
from jaxrisk.envs.horizon import KnownModel, strip_horizon

TIE_TOLERANCE = 1e-14
"""Action values with a smaller relative difference differ only by rounding."""
MAX_STAGES = 2048
"""The maximum number of decision stages for a problem with no horizon."""
MIN_UNDISCOUNTED_STAGES = 256
UNDISCOUNTED_STAGES_PER_STATE = 8
"""A heuristic for discount 1 and no horizon: enough stages for nearly all episodes to end."""

StagePolicies = Float[np.ndarray, "times states actions"]


class StageSchedule(NamedTuple):
    """The stages of a dynamic program, after which a default policy applies.

    Attributes:
      default_policy: Usually the risk-neutral optimum, shape [times, states, actions]. Its last
        time step also applies to all later ones.
      decision_count: The number of stages in which the program selects actions.
      lookahead_count: The number of further stages in which it evaluates `default_policy`. Without
        them, the program would postpone risks until after its last stage.
    """

    default_policy: StagePolicies
    decision_count: int
    lookahead_count: int

    @classmethod
    def from_problem(
        cls, problem: KnownModel, default_policy: np.ndarray, truncation_weight: float
    ) -> Self:
        """Schedule stages until discountᵗ ≤ `truncation_weight`, up to a maximum stage count."""
        shape = strip_horizon(problem).action_mask.shape
        return cls(default_policy.reshape(-1, *shape), *count_stages(problem, truncation_weight))

    def get_default_policy(self, times: ArrayLike) -> StagePolicies:
        """Return the default policy's probabilities for the time steps `times`."""
        return self.default_policy.take(np.asarray(times), axis=0, mode="clip")


def count_stages(problem: KnownModel, truncation_weight: float) -> tuple[int, int]:
    """Return the `decision_count` and the `lookahead_count` of a `StageSchedule`."""
    mdp = strip_horizon(problem)
    effective_horizon = compute_effective_horizon(problem, truncation_weight)
    max_decisions = MAX_STAGES
    if problem.horizon:
        max_decisions = problem.horizon
    elif mdp.discount == 1:
        scaled_count = UNDISCOUNTED_STAGES_PER_STATE * len(mdp.action_mask)
        max_decisions = int(np.clip(scaled_count, MIN_UNDISCOUNTED_STAGES, MAX_STAGES))
    decision_count = int(min(effective_horizon, max_decisions))
    return decision_count, int(min(effective_horizon - decision_count, decision_count))


def scan_backward_induction(
    compute_q: Callable[[Array, Array], Array],
    aggregate_q: Callable[[Array, Array, Array], Array],
    terminal_values: Array,
    action_mask: Numeric,
    default_policy: Array,
    decision_count: int,
    lookahead_count: int,
) -> tuple[Array, Array]:
    """Run backward induction over the stages of a `StageSchedule`.

    Args:
      compute_q: Maps the next stage's values and the time to the action values Q, shape
        [states, actions, ...].
      aggregate_q: Maps Q, a policy and the time to that policy's values, shape [states, ...].
      terminal_values: The values after the last stage, shape [states, ...].
      action_mask: The available actions, shape [states, actions].
      default_policy: As in `StageSchedule`.
      decision_count: As in `StageSchedule`. It must be static.
      lookahead_count: As in `StageSchedule`. It must be static.

    Returns:
      The values at time 0, shape [states, ...], and the optimal actions, shape
      [decision_count, states, ...].
    """
    action_dtype = np.min_scalar_type(action_mask.shape[1])

    def append_value_axes(array: Array) -> Array:
        return jnp.expand_dims(array, range(array.ndim, array.ndim + terminal_values.ndim - 1))

    def back_up_default(next_values: Array, time: Array) -> tuple[Array, None]:
        policy = append_value_axes(default_policy[jnp.minimum(time, len(default_policy) - 1)])
        return aggregate_q(compute_q(next_values, time), policy, time), None

    def back_up_greedy(
        carry: tuple[Array, Array], time: Array
    ) -> tuple[tuple[Array, Array], Array]:
        next_values, next_action = carry
        q = jnp.where(append_value_axes(action_mask), compute_q(next_values, time), -jnp.inf)
        values = q.max(axis=1)
        # Ties keep the next stage's action. Otherwise a zero-cost no-op could win in every stage.
        next_action_q = jnp.take_along_axis(q, next_action[:, None], axis=1)[:, 0]
        is_tie = next_action_q >= values - TIE_TOLERANCE * jnp.abs(values)
        action = jnp.where(is_tie, next_action, q.argmax(axis=1).astype(action_dtype))
        return (values, action), action

    values = terminal_values
    if lookahead_count:
        lookahead_times = decision_count + jnp.arange(lookahead_count)
        values, _ = lax.scan(back_up_default, values, lookahead_times, reverse=True)
    final_policy = default_policy[min(decision_count, len(default_policy) - 1)]
    final_action = append_value_axes(final_policy.argmax(axis=1).astype(action_dtype))
    carry = values, jnp.broadcast_to(final_action, values.shape)
    (values, _), actions = lax.scan(back_up_greedy, carry, jnp.arange(decision_count), reverse=True)
    return values, actions
