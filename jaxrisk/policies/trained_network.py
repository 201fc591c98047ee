"""A trained neural network policy for a simulator."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike

from jaxrisk.core.errors import InputError
from jaxrisk.core.struct import callable_pytree_dataclass
from jaxrisk.core.types import ArrayTree, EnvState, Params
from jaxrisk.envs.model import Model
from jaxrisk.envs.protocol import get_observation_size, has_discrete_observations
from jaxrisk.envs.return_augmentation import ReturnAugmentedEnv
from jaxrisk.envs.simulator import Simulator, SimulatorState
from jaxrisk.networks.mlp import MLP
from jaxrisk.policies.neural import NetworkPolicy
from jaxrisk.policies.normalized import NormalizedPolicy
from jaxrisk.policies.storage import NORMALIZED_KEYS, write_policy_arrays
from jaxrisk.policies.trained import TrainedPolicy


@callable_pytree_dataclass
class TrainedNetworkPolicy(TrainedPolicy):
    """A network's trained weights, with the mapping from a simulator's states to its inputs.

    Attributes:
      problem: The simulator as the policy observed it in training, which fixes the standardization
        of the features. It is a `ReturnAugmentedEnv` if the policy also observes the return so far.
      parametric_policy: The parameterized policy.
      params: The trained parameters θ of `parametric_policy`.
    """

    problem: Simulator | ReturnAugmentedEnv
    parametric_policy: NetworkPolicy | NormalizedPolicy
    params: Params

    suffix = ".npz"

    @property
    def simulator(self) -> Simulator:
        """`problem` without its return augmentation."""
        if isinstance(self.problem, ReturnAugmentedEnv):
            return self.problem.problem
        return self.problem

    @property
    def weights(self) -> ArrayTree:
        """The network's weights, as the pytree that its `apply` function takes."""
        policy = self.parametric_policy
        if isinstance(policy, NormalizedPolicy):
            weights = self.params.network
        else:
            weights = policy.compute_weights(self.params, self.problem).network
        network = policy.network.on(self.problem)
        if isinstance(network, MLP):
            return weights
        return network.restore_weights(weights, get_observation_size(self.problem))

    def __call__(
        self, state: EnvState, key: Array, time: ArrayLike = 0, earned: ArrayLike = 0.0
    ) -> Array:
        """Sample an action.

        Args:
          state: One state, as the simulator's `reset` and `step` functions return it.
          key: A PRNG key.
          time: The number of steps since the start of the episode.
          earned: The discounted return accumulated since the start of the episode.

        Returns:
          The action to pass to `step`: indices for `Choices`, or values within a `Box`.
        """
        noise = self.parametric_policy.sample_noise(self.problem, key, 1)[0]
        return self._select_action(self.simulator.wrap_state(state, time), time, earned, noise)

    def describe_inputs(self) -> dict[str, tuple[int, ...]]:
        """Return the shapes of the arguments of `act_on_features` that can affect the action."""
        simulator = self.simulator
        observes_return = np.isfinite(getattr(self.problem, "spread", np.inf))
        shapes: dict[str, tuple[int, ...]] = {"features": np.shape(simulator.feature_scale)}
        if simulator.horizon or (observes_return and simulator.discount < 1):
            shapes["time"] = ()
        if observes_return:
            shapes["earned"] = ()
        if not isinstance(self.parametric_policy, NormalizedPolicy) or self.params.noise != 0:
            shapes["noise"] = simulator.actions.output_shape
        return shapes

    def act_on_features(
        self, features: Array, time: ArrayLike = 0, earned: ArrayLike = 0.0, noise: ArrayLike = 0.0
    ) -> Array:
        """Return the action for the features of a state, with given noise.

        Args:
          features: The leaves of the simulator's features, flattened and concatenated.
          time: The number of steps since the start of the episode.
          earned: The discounted return accumulated since the start of the episode.
          noise: Standard normal noise for a `Box`, or standard Gumbel noise for `Choices`.

        Returns:
          The action, as from a call.
        """
        simulator = self.simulator
        dynamics = simulator.dynamics._replace(features=jnp.asarray)
        problem: Any = dataclasses.replace(simulator, dynamics=dynamics)
        if isinstance(self.problem, ReturnAugmentedEnv):
            problem = dataclasses.replace(self.problem, problem=problem)
        policy = dataclasses.replace(self, problem=problem)
        return policy._select_action(SimulatorState(features, time), time, earned, noise)

    def _select_action(
        self, state: EnvState, time: ArrayLike, earned: ArrayLike, noise: Any
    ) -> Array:
        problem = self.problem
        if isinstance(problem, ReturnAugmentedEnv):
            state = problem.wrap_state(state, time, earned)
        policy: Any = self.parametric_policy
        sampler = policy.build_sampler(jax.tree.map(jnp.asarray, self.params), problem)
        action = policy.select_action(sampler, problem.observe(state), noise)
        return problem.actions.convert_action(action)

    def check_compatible(self, model: Model) -> None:
        """Check that `model` is a simulator with the observations that the policy was trained on.

        Args:
          model: The model to check against.

        Raises:
          InputError: If `model` is tabular, or has another number of features or another horizon.
        """
        if has_discrete_observations(model.problem):
            raise InputError("this is a policy for a simulator, but model is a tabular MDP")
        if model.problem is not self.problem:
            check_observations(
                model.problem, len(self.simulator.feature_scale), self.simulator.horizon
            )

    def _write_file(self, path: Path) -> None:
        policy = self.parametric_policy
        arrays: dict[str, Any] = {}
        if isinstance(policy, NormalizedPolicy):
            weights, bias, noise, inputs = self.params
            arrays.update(zip(NORMALIZED_KEYS, (bias, noise, *inputs), strict=True))
        elif isinstance(policy, NetworkPolicy):
            weights = policy.compute_weights(self.params, self.problem)
        else:
            raise InputError(
                "policy.npz can hold only a NetworkPolicy or a NormalizedPolicy; got "
                f"{type(policy).__name__}. Save its params yourself, and restore the policy with "
                "policy_of"
            )
        for index, leaf in enumerate(jax.tree.leaves(weights)):
            arrays[f"weights_{index}"] = leaf
        arrays["origin"] = self.simulator.feature_offset
        arrays["unit"] = self.simulator.feature_scale
        arrays["horizon"] = self.simulator.horizon or 0  # 0 means no horizon.
        if isinstance(policy.network, MLP):
            arrays["layers"] = policy.network.layers
            arrays["units"] = policy.network.units
        if isinstance(self.problem, ReturnAugmentedEnv):
            arrays["threshold"] = self.problem.threshold
            arrays["spread"] = self.problem.spread
        write_policy_arrays(path, arrays)

    def __repr__(self) -> str:
        return f"TrainedNetworkPolicy({optax.tree.size(self.params)} parameters)"


def check_observations(simulator: Simulator, feature_count: int, horizon: int | None) -> None:
    """Raise InputError unless `simulator` has the `feature_count` and `horizon` of a policy."""
    if feature_count != len(simulator.feature_scale):
        raise InputError(
            f"this policy takes {feature_count} features, but the simulator has "
            f"{len(simulator.feature_scale)}"
        )
    if horizon != simulator.horizon:
        raise InputError(
            f"this policy was trained with horizon {horizon}, and not {simulator.horizon}; set "
            f"horizon={horizon} on the model"
        )
