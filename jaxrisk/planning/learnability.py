"""Checks that a known model's objective is well defined for softmax policies.

A softmax policy assigns every available action positive probability. All such policies have the
same recurrent classes, so the checks inspect only the uniform policy.
"""

import numpy as np

from jaxrisk.core.errors import InputError
from jaxrisk.core.tracers import is_traced
from jaxrisk.envs.horizon import KnownModel, strip_horizon
from jaxrisk.envs.protocol import Problem
from jaxrisk.planning import graph
from jaxrisk.planning.arguments import build_uniform_policy
from jaxrisk.planning.outcome_table import OutcomeTable


def check_learnable(problem: Problem) -> None:
    """Raise `InputError` if a softmax policy cannot optimize `problem`.

    Only known models with no horizon are checked. A traced model is accepted without a check.
    """
    if not isinstance(problem, KnownModel) or problem.horizon:
        return
    if is_traced(problem):
        return
    if problem.average:
        _check_average_reward(problem)
    elif problem.discount == 1:
        _check_termination(problem)


def check_unichain(problem: KnownModel) -> None:
    """Raise `InputError` if the uniform policy can reach several recurrent classes."""
    _, labels = _classify_uniform_chain(problem)
    _check_class_count(labels)


def _check_average_reward(problem: KnownModel) -> None:
    """Raise `InputError` unless there is one recurrent class, which every policy reaches."""
    chain, labels = _classify_uniform_chain(problem)
    _check_class_count(labels)
    table = OutcomeTable.from_mdp(strip_horizon(problem))
    is_transient = (chain.outcome_counts > 0) & (labels < 0)
    if graph.find_closed_rows(table, is_transient[table.row_state]).any():
        raise InputError(
            "average=True is not supported for this MDP: a closed recurrent class is reachable "
            "from the initial state, and some deterministic policy avoids it but no softmax policy "
            "can. Set discount < 1 instead"
        )


def _check_termination(problem: KnownModel) -> None:
    """Raise `InputError` if a reachable recurrent state can yield a nonzero reward."""
    chain, labels = _classify_uniform_chain(problem)
    rewarding_states = chain.state[chain.has_reward]
    if (labels[rewarding_states] >= 0).any():
        raise InputError(
            "with discount=1, the return never ends: a learner's softmax policy assigns every "
            "action positive probability, so it can reach a recurrent class with nonzero rewards. "
            "Set discount < 1 or a horizon, or use solve with its default algorithm"
        )


def _check_class_count(labels: np.ndarray) -> None:
    class_count = len(np.unique(labels[labels >= 0]))
    if class_count > 1:
        raise InputError(
            "the gradient of the average reward requires one recurrent class, but "
            f"{class_count} recurrent classes are reachable from the initial state. "
            "Set start to a state inside one of them, or set discount < 1"
        )


def _classify_uniform_chain(problem: KnownModel) -> tuple[OutcomeTable, np.ndarray]:
    """Return the uniform policy's Markov chain on the reachable states, and a label per state.

    The label identifies the state's recurrent class. It is −1 for transient or unreachable states.
    """
    mdp = strip_horizon(problem)
    chain = OutcomeTable.from_mdp(mdp).build_chain(build_uniform_policy(mdp))
    chain = chain.select_rows(graph.find_reachable(chain, OutcomeTable.from_start(mdp).next_state))
    return chain, graph.label_recurrent_classes(chain)
