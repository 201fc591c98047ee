"""The default critic of the score-function presets, whose type depends on the problem."""

import jax
import numpy as np

from jaxrisk.core.schedules import Schedule
from jaxrisk.core.struct import pytree_dataclass, static_field
from jaxrisk.core.tracers import is_traced
from jaxrisk.critics.neural import NetworkCritic
from jaxrisk.critics.variance import VarianceCritic

TD_STEP = Schedule(0.2, exponent=0.7, delay=30.0)
"""The default step-size schedule of a linear critic in an actor-critic preset."""


@pytree_dataclass
class DefaultCritic(VarianceCritic):
    """A preset's critic if the user passes none. A `NetworkCritic` replaces it on a simulator."""

    step: Schedule = TD_STEP
    direct: bool = static_field(default=True)

    def build_simulator_critic(self) -> NetworkCritic | VarianceCritic:
        """Build the critic for a simulator, preserving any setting that the user changed.

        The result is a `NetworkCritic`, which keeps a non-default `step`. If `trace`, `normalise`
        or a feature table differs from its default, the result is this linear critic instead.
        """
        if self.trace is not None or self._get_feature_tables() or not self.normalise:
            return self
        step_leaves = jax.tree.leaves(self.step)
        if is_traced(self.step) or np.allclose(step_leaves, jax.tree.leaves(TD_STEP)):
            return NetworkCritic()
        return NetworkCritic(step=self.step)
