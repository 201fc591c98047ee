"""`Simulator`: a problem that can only be sampled, whose state is any pytree of arrays."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxrisk.core.cost_names import key_by_cost_name
from jaxrisk.core.errors import InputError
from jaxrisk.core.ranges import Fraction
from jaxrisk.core.struct import pytree_dataclass, static_field
from jaxrisk.core.types import ArrayTree, EnvNoise, EnvState
from jaxrisk.envs.discounting import compute_remaining_fraction
from jaxrisk.envs.protocol import AnyOutcome, CostOutcome, Outcome
from jaxrisk.envs.spaces import ActionSpace
from jaxrisk.networks.custom import Network
from jaxrisk.networks.inputs import FeatureLayout
from jaxrisk.networks.mlp import MLP


class SimulatorState(NamedTuple):
    """The state of a `Simulator`.

    Attributes:
      state: The state of the user's functions.
      time: The number of steps since the episode began, or None if there is no horizon.
    """

    state: EnvState
    time: ArrayTree


class Dynamics(NamedTuple):
    """The user's functions, as `jaxrisk.simulator` documents them.

    They are `jax.tree_util.Partial` objects, so their bound arguments are traced.
    """

    reset: Callable[[Array], EnvState]
    step: Callable[[EnvState, Array, EnvNoise], tuple[ArrayTree, ...]]
    features: Callable[[EnvState], ArrayTree]
    noise: Callable[[Array, int], EnvNoise] | None


class HeldOutStates(NamedTuple):
    """The initial states of recorded data that training never uses, along a leading axis.

    Attributes:
      validation: `solve` selects its policy on one episode from each of these.
      test: The reported statistics come from one episode from each of these.
    """

    validation: EnvState
    test: EnvState


@pytree_dataclass
class Simulator:
    """A `Problem` defined by a user's functions. Create one with `jaxrisk.simulator`.

    An observation is `(features - origin) / unit`. Under a horizon, the time is appended, scaled
    to [−2, 2].

    Attributes:
      dynamics: The user's functions.
      actions: The action space.
      discount: The discount factor.
      feature_offset: The offset that is subtracted from the features, shape [features].
      feature_scale: The scale that the features are divided by, shape [features].
      dtypes: The dtypes of the state's leaves. States are cast to them, because `reset` may return
        integers where `step` returns floats.
      feature_layout: The structure of the features before they are flattened.
      network: The default policy network, or None for an `MLP`.
      horizon: The maximum number of steps in an episode, or None if there is no maximum.
      average: Whether the criterion is the long-run per-step reward.
      time_limit: The number of steps after which `ppo` and `pathwise` truncate an episode, or None.
      held_out: Initial states that `reset` never returns, or None.
      cost_names: The names of the costs that `step` returns.
    """

    dynamics: Dynamics
    actions: ActionSpace
    discount: Fraction
    feature_offset: Float[np.ndarray, " features"]
    feature_scale: Float[np.ndarray, " features"]
    dtypes: tuple[np.dtype, ...] = static_field()
    feature_layout: FeatureLayout = static_field()
    network: MLP | Network | None = None
    horizon: int | None = static_field(default=None)
    average: bool = static_field(default=False)
    time_limit: int | None = static_field(default=None)
    held_out: HeldOutStates | None = None
    cost_names: tuple[str, ...] = static_field(default=())

    action_mask = None
    features = None
    fixed_start = False

    def remaining(self, state: SimulatorState) -> ArrayLike:
        if self.horizon is None:
            return 1.0
        return compute_remaining_fraction(self.discount, self.horizon, self.horizon - state.time)

    def with_discount(self, discount: float) -> Self:
        if self.average:
            raise InputError(
                f"the average reward has no discount; got discount={discount} for a problem with "
                "average=True"
            )
        return dataclasses.replace(self, discount=discount)

    def reset(self, key: Array, count: int) -> SimulatorState:
        def sample_initial_state(key: Array) -> SimulatorState:
            return self.wrap_state(self.dynamics.reset(key), 0)

        return jax.vmap(sample_initial_state)(jax.random.split(key, count))

    def noise(self, key: Array, count: int) -> EnvNoise:
        sample_noise = self.dynamics.noise or jax.random.split
        return sample_noise(key, count)

    def step(self, state: SimulatorState, action: Array, noise: EnvNoise) -> AnyOutcome:
        return self.apply_action(state, self.convert_action(action), noise)

    def convert_action(self, action: Array) -> Array:
        """Return the action that the user's `step` receives for a policy's output."""
        return self.actions.convert_action(action)

    def apply_action(self, state: SimulatorState, action: Array, noise: EnvNoise) -> AnyOutcome:
        """Take a step with an `action` that is already in the action space."""
        next_state, reward, done, *extra = self.dynamics.step(state.state, action, noise)
        done = jnp.asarray(done, bool).reshape(())
        time = 0
        if self.horizon is not None:
            time = state.time + 1
            done |= time >= self.horizon
        outcome = Outcome(self.wrap_state(next_state, time), _convert_to_scalar(reward), done)
        if not self.cost_names:
            return outcome
        return CostOutcome(*outcome, jax.tree.map(_convert_to_scalar, key_by_cost_name(*extra)))

    def observe(self, state: SimulatorState) -> Float[Array, " inputs"]:
        observation = (
            compute_feature_vector(self.dynamics, state.state) - self.feature_offset
        ) / self.feature_scale
        if self.horizon is None:
            return observation
        return jnp.append(observation, 4 * state.time / self.horizon - 2)

    def wrap_state(self, state: EnvState, time: ArrayLike) -> SimulatorState:
        """Cast a state of the user's functions to `dtypes`, and attach the time to it."""
        leaves, structure = jax.tree.flatten(state)
        state = jax.tree.unflatten(structure, map(jnp.asarray, leaves, self.dtypes))
        return SimulatorState(state, None if self.horizon is None else jnp.asarray(time, jnp.int32))


def compute_feature_vector(dynamics: Dynamics, state: EnvState) -> Float[Array, " features"]:
    """Concatenate the leaves of `dynamics.features(state)` into one floating-point vector."""
    leaves = jax.tree.leaves(dynamics.features(state))
    return jnp.concatenate([jnp.asarray(leaf, float).ravel() for leaf in leaves])


def _convert_to_scalar(value: ArrayLike) -> Array:
    return jnp.asarray(value, float).reshape(())
