"""Evaluation on recorded data that training has not used: one episode from each held-out state."""

import functools
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxrisk import rollout
from jaxrisk.core.errors import InputError
from jaxrisk.core.struct import pytree_dataclass, static_field
from jaxrisk.core.types import EnvState
from jaxrisk.envs.protocol import Problem
from jaxrisk.envs.simulator import Simulator, SimulatorState
from jaxrisk.evaluation.confidence_intervals import Z_95
from jaxrisk.evaluation.empirical import EmpiricalReturnDistribution
from jaxrisk.evaluation.episode_batches import describe_failure, estimate_rounding_error
from jaxrisk.evaluation.returns import StatisticsWithBounds
from jaxrisk.evaluation.signals import estimate_with_costs, select_cost_spec
from jaxrisk.objectives import Objective
from jaxrisk.policies.spec import PolicySpec


@pytree_dataclass
class _EnumeratingSimulator(Simulator):
    """A simulator whose `reset` returns every state of one part of `held_out` once."""

    part: str = static_field(default="test")

    def reset(self, key: Array, count: int) -> SimulatorState:
        states = getattr(self.held_out, self.part)
        return jax.vmap(self.wrap_state, in_axes=(0, None))(states, 0)


class HeldOutSample:
    """The episodes from a simulator's held-out states, which are assumed to be independent.

    Resampling the states would only narrow the intervals around this sample's own error.

    Args:
      spec: The policy to simulate.
      key: The PRNG key of any other randomness.
      part: A field of `HeldOutStates`.

    Attributes:
      returns: The return from every state, in float64.
      transitions: The number of simulated transitions.

    Raises:
      InputError: If a return is not finite.
    """

    def __init__(self, spec: PolicySpec, key: jax.Array, part: str = "test") -> None:
        self._arguments = spec, key, part
        sampled = jax.device_get(_simulate(spec, key, part))
        self.returns = np.asarray(sampled.returns, np.float64)
        if not np.isfinite(self.returns).all():
            raise InputError(describe_failure(spec, sampled.is_finite))
        self.transitions = int(sampled.steps) * len(self.returns)
        rounding_error = estimate_rounding_error(int(sampled.steps)) * abs(self.returns).max()
        self._value_error = float(rounding_error + sampled.remainder)

    def build_distribution(self, z: float = Z_95) -> EmpiricalReturnDistribution:
        """Return the distribution of the returns, with intervals of `z` standard errors."""
        return EmpiricalReturnDistribution(self.returns, self._value_error, z)

    def estimate_statistics(
        self, objective: Objective | None = None, z: float = Z_95
    ) -> StatisticsWithBounds:
        """Estimate the statistics that `objective` depends on."""
        if objective is None or not objective.cost_constraints:
            return self.build_distribution(z).estimate_statistics(objective)
        spec, key, part = self._arguments

        def estimate_signal(name: str | None, objective: Objective) -> StatisticsWithBounds:
            sample = HeldOutSample(select_cost_spec(spec, name), key, part) if name else self
            return sample.estimate_statistics(objective, z)

        return estimate_with_costs(objective, estimate_signal)


def has_held_out_states(problem: Problem) -> bool:
    """Return whether `problem` is evaluated on held-out states."""
    return getattr(problem, "held_out", None) is not None


@functools.partial(jax.jit, static_argnames="part")
def _simulate(spec: Any, key: Array, part: str) -> rollout.SampledReturns:
    def is_simulator(node: object) -> bool:
        return isinstance(node, Simulator)

    def replace_reset(node: Any) -> Any:
        return _EnumeratingSimulator(**vars(node), part=part) if is_simulator(node) else node

    states: EnvState = getattr(spec.problem.held_out, part)
    problem = jax.tree.map(replace_reset, spec.problem, is_leaf=is_simulator)
    count = len(jax.tree.leaves(states)[0])
    return rollout.sample_returns(problem, spec.policy, spec.params, key, count, 0.0)
