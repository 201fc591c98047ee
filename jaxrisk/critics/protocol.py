"""The interface of a state-value critic, as the gradient estimators use it."""

from typing import Protocol, Self

from jaxtyping import Array

from jaxrisk.core.moments import Moments
from jaxrisk.core.schedules import Schedule
from jaxrisk.core.types import CriticParams
from jaxrisk.envs.protocol import Problem, Transition


class ValueCritic(Protocol):
    """A critic that predicts the mean and the variance from an observation. It must be a pytree."""

    @property
    def step(self) -> Schedule:
        """The schedule of the step size."""

    def on(self, problem: Problem) -> Self:
        """Return this critic with the defaults that depend on `problem` resolved."""

    def init(self, problem: Problem) -> CriticParams:
        """Create the initial weights."""

    def moments(self, weights: CriticParams, state: Array) -> Moments:
        """Predict the mean and the variance for one observation, `state`."""

    def update_on_trajectory(
        self, weights: CriticParams, transitions: Transition, step_size: Array
    ) -> tuple[CriticParams, Moments]:
        """Return the weights after training on consecutive `transitions`, and their TD errors."""
