"""Finite-horizon problems, whose episodes end after a fixed number of steps."""

import dataclasses
from typing import Annotated, Any, Self

import jax.numpy as jnp
import numpy as np
from annotated_types import Ge
from jaxtyping import Array, Bool

from jaxrisk.core.errors import InputError, prefix_errors
from jaxrisk.core.settings import validate_value
from jaxrisk.core.struct import pytree_dataclass, static_field
from jaxrisk.envs.discounting import compute_remaining_fraction
from jaxrisk.envs.outcomes import check_table_size
from jaxrisk.envs.protocol import AnyOutcome, Features, check_is_problem
from jaxrisk.envs.simulator import Simulator
from jaxrisk.envs.tabular import TabularMDP, TabularNoise

HorizonLength = Annotated[int, Ge(1)]


@pytree_dataclass
class FiniteHorizonMDP:
    """A tabular MDP whose episodes end after `horizon` steps. Create one with `with_horizon`.

    The state index is `time * state_count + state`. The time must be observable, because the
    optimal policy depends on it and a critic without it would estimate the wrong variance.

    Attributes:
      mdp: The MDP without a horizon.
      horizon: The maximum number of steps in an episode.
    """

    mdp: TabularMDP
    horizon: HorizonLength = static_field()

    @property
    def discount(self) -> float:
        return self.mdp.discount

    @property
    def action_mask(self) -> Bool[np.ndarray, "steps*states actions"]:
        inner_states = np.tile(np.arange(self._inner_state_count), self.horizon)
        return self.mdp.action_mask[..., inner_states, :]

    @property
    def average(self) -> bool:
        return False

    @property
    def features(self) -> Features | None:
        """The policy features of `mdp`, repeated for every time step, or None if it has none.

        The critic is tabular, because its values depend on the time.
        """
        if self.mdp.features is None:
            return None
        return Features(jnp.tile(self.mdp.features.policy, (self.horizon, 1, 1)))

    @property
    def fixed_start(self) -> bool:
        return self.mdp.fixed_start

    @property
    def cost_names(self) -> tuple[str, ...]:
        return self.mdp.cost_names

    def remaining(self, state: Array) -> Array:
        time = state // self._inner_state_count
        return compute_remaining_fraction(self.discount, self.horizon, self.horizon - time)

    def observe(self, state: Array) -> Array:
        return state

    def with_discount(self, discount: float) -> Self:
        return dataclasses.replace(self, mdp=self.mdp.with_discount(discount))

    def reset(self, key: Array, count: int) -> Array:
        return self.mdp.reset(key, count)

    def noise(self, key: Array, count: int) -> TabularNoise:
        return self.mdp.noise(key, count)

    def step(self, state: Array, action: Array, noise: TabularNoise) -> AnyOutcome:
        time, inner_state = jnp.divmod(state, self._inner_state_count)
        outcome = self.mdp.step(inner_state, action, noise)
        next_time = jnp.minimum(time + 1, self.horizon - 1)
        next_state = next_time * self._inner_state_count + outcome.next_state
        terminal = outcome.terminal | (time + 1 == self.horizon)
        return outcome._replace(next_state=next_state, terminal=terminal)

    @property
    def _inner_state_count(self) -> int:
        return self.mdp.action_mask.shape[-2]


KnownModel = TabularMDP | FiniteHorizonMDP
"""A problem whose transition probabilities and rewards can be read, and not only sampled."""


def with_horizon(mdp: Any, steps: int) -> Any:
    """End a problem's episodes after a fixed number of steps.

    Learners observe the time. For a tabular MDP, the state index becomes
    `time * state_count + state`. For a simulator, the time is appended to the features.

    Args:
      mdp: A tabular MDP or a simulator. If it already has a horizon, that horizon is replaced.
      steps: The maximum number of steps in an episode, at least 1.

    Returns:
      The finite-horizon problem, with the same discount factor.

    Raises:
      InputError: If `mdp` is not a problem or has the average-reward criterion, `steps` is not a
        positive integer, or a table would have over 20 million state-action pairs in all steps.
    """
    check_is_problem(mdp)
    mdp = strip_horizon(mdp)
    steps = validate_value("horizon", HorizonLength, steps)
    if mdp.average:
        raise InputError(
            f"the average reward has no horizon; got horizon={steps} for a problem with "
            "average=True"
        )
    if isinstance(mdp, Simulator):
        return dataclasses.replace(mdp, horizon=steps)
    state_count, action_count = mdp.action_mask.shape[-2:]
    with prefix_errors(f"with horizon={steps:,}"):
        check_table_size(steps * state_count, action_count)
    return FiniteHorizonMDP(mdp, steps)


def strip_horizon(problem: KnownModel) -> TabularMDP:
    """Return the MDP inside a `FiniteHorizonMDP`, and any other problem unchanged."""
    return problem.mdp if isinstance(problem, FiniteHorizonMDP) else problem


def replace_mdp(problem: KnownModel, mdp: TabularMDP) -> KnownModel:
    """Return `mdp` with the horizon of `problem`, if that has one."""
    return FiniteHorizonMDP(mdp, problem.horizon) if problem.horizon else mdp
