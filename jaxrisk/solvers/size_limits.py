"""Refuses a tail objective on a model that is too large, before any work on it."""

import numpy as np

from jaxrisk.core.errors import InputError
from jaxrisk.core.memory import get_host_memory
from jaxrisk.envs.model import Model
from jaxrisk.envs.reachability import mark_reachable
from jaxrisk.measures import Entropic, EVaR
from jaxrisk.objectives import Objective
from jaxrisk.planning import entropic, utility_dp
from jaxrisk.planning.backward_induction import count_stages
from jaxrisk.runner.blocks import MAX_MEMORY_FRACTION
from jaxrisk.solvers.column_generation import MAX_COLUMNS

MAX_OUTCOME_STEPS = 5e8
"""The maximum of outcomes × stages, at which one dynamic program takes about a minute."""
POLICY_COPIES = 4
"""The copies of one policy that exist while it is built and evaluated."""
LATTICE_BYTES_PER_PAIR = 32
"""The working memory of a stage, for each state-action pair and lattice point."""


def check_tail_problem_size(model: Model, objective: Objective) -> None:
    """Raise `InputError` if the dynamic programs for `objective` would not fit in time or memory.

    Only the states that are reachable from the start count.
    """
    mdp = model.mdp
    state_count, action_count = mdp.action_mask.shape
    states = mdp.pair // action_count
    is_reachable = mark_reachable(states, mdp.next_state, mdp.start_state, state_count)
    state_count = int(is_reachable.sum())
    pair_count = state_count * action_count
    outcome_count = int(is_reachable[states].sum())
    decision_count, lookahead_count = count_stages(model.problem, entropic.TRUNCATION_WEIGHT)
    markov_bytes = POLICY_COPIES * 8 * decision_count * pair_count
    if type(objective.measure) in (Entropic, EVaR) and not objective.constraints:
        _check_limits(outcome_count * (decision_count + lookahead_count), markov_bytes)
        return

    decision_count, lookahead_count = count_stages(model.problem, utility_dp.TRUNCATION_WEIGHT)
    if mdp.reward_noise is not None:
        noisy_count = int(np.count_nonzero(mdp.reward_noise[is_reachable[states]]))
        outcome_count += (utility_dp.NOISE_BINS - 1) * noisy_count
    entry_bytes = np.min_scalar_type(state_count * (model.problem.horizon or 1)).itemsize
    policy_count = POLICY_COPIES + (MAX_COLUMNS if objective.constraints else 0)
    point_bytes = policy_count * entry_bytes * decision_count * state_count
    point_bytes += LATTICE_BYTES_PER_PAIR * pair_count
    required_bytes = max(utility_dp.MIN_POINTS * point_bytes, markov_bytes)
    _check_limits(outcome_count * (decision_count + lookahead_count), required_bytes)


def _check_limits(outcome_steps: int, required_bytes: int) -> None:
    available_bytes = MAX_MEMORY_FRACTION * get_host_memory()
    if outcome_steps > MAX_OUTCOME_STEPS:
        cause = (
            f"it has {outcome_steps:.2g} outcomes × steps, and the limit is {MAX_OUTCOME_STEPS:g}"
        )
    elif required_bytes > available_bytes:
        cause = (
            f"it would need {required_bytes / 2**30:.1f} GiB of memory, but only "
            f"{available_bytes / 2**30:.1f} GiB is available"
        )
    else:
        return
    raise InputError(
        f"the model is too large for dynamic programming over its return distribution: {cause}; "
        "lower the discount or the horizon, or set algorithm to 'score'"
    )
