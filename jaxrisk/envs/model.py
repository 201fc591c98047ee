"""`Model`: a problem together with the names of its states and actions."""

from typing import Any, NamedTuple, Self

import numpy as np

from jaxrisk.envs.horizon import KnownModel, strip_horizon
from jaxrisk.envs.labels import Labels
from jaxrisk.envs.protocol import check_is_problem, has_discrete_observations
from jaxrisk.envs.tabular import TabularMDP


class Model(NamedTuple):
    """A problem together with the names of its states and actions, as `jaxrisk.load` returns it.

    Attributes:
      problem: The `Problem`, a pytree that can be passed to jitted functions.
      labels: The names of the states and actions, which stay on the host. A state has one name for
        all time steps. A simulator's labels are empty.
    """

    problem: Any
    labels: Labels

    @classmethod
    def from_problem(cls, problem: Any) -> Self:
        """Create a model whose states and actions are named by their indices.

        Args:
          problem: A problem, or a `Model`, which is returned unchanged.

        Returns:
          The model. Its labels are empty if `problem` is a simulator.

        Raises:
          InputError: If `problem` is neither a problem nor a `Model`.
        """
        if isinstance(problem, cls):
            return problem
        check_is_problem(problem)
        if not has_discrete_observations(problem):
            return cls(problem, Labels([], []))
        row_count, action_count = np.shape(problem.action_mask)
        return cls(problem, Labels.from_counts(row_count // (problem.horizon or 1), action_count))

    @property
    def is_known(self) -> bool:
        """Whether the transition probabilities and rewards can be read, and not only sampled."""
        return isinstance(self.problem, KnownModel)

    @property
    def mdp(self) -> TabularMDP:
        """The tabular MDP of a known model, without its horizon."""
        return strip_horizon(self.problem)

    @property
    def action_mask(self) -> np.ndarray:
        """The available actions, shape [states, actions], with one row for every state label."""
        return np.asarray(self.problem.action_mask)[: len(self.labels.states)]

    @property
    def terminal_mask(self) -> np.ndarray:
        """The states from which no nonzero reward or cost is reachable, shape [states].

        All entries are false if the model is not known or has the average-reward criterion.
        """
        terminal = self.mdp.terminal if self.is_known else None
        return np.zeros(len(self.labels.states), bool) if terminal is None else terminal

    def list_terminal_states(self) -> list[str]:
        """List the states whose outcomes are all self-loops with no reward or cost.

        Returns:
          The labels of those states, or an empty list if the model is not known.
        """
        if not self.is_known:
            return []
        mdp = self.mdp
        state = mdp.pair // mdp.action_mask.shape[1]
        is_active = (mdp.next_state != state) | (mdp.reward != 0)
        if mdp.reward_noise is not None:
            is_active |= mdp.reward_noise > 0
        for cost in mdp.costs.values():
            is_active |= cost != 0
        active_counts = np.bincount(state[is_active], minlength=len(self.labels.states))
        return [self.labels.states[index] for index in np.flatnonzero(active_counts == 0).tolist()]


def get_problem(model_or_problem: Any) -> Any:
    """Return the problem of a `Model`, or the argument itself if it is already a problem."""
    problem = model_or_problem.problem if isinstance(model_or_problem, Model) else model_or_problem
    check_is_problem(problem)
    return problem
