"""Loading a saved policy: a table from a delimited file, or any other policy from an .npz file."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxrisk.core.errors import InputError, prefix_errors
from jaxrisk.core.settings import configure
from jaxrisk.core.types import ArrayTree
from jaxrisk.envs.labels import Labels
from jaxrisk.envs.log import TransitionLog, get_structure
from jaxrisk.envs.model import Model
from jaxrisk.envs.protocol import Problem, get_observation_size, has_discrete_observations
from jaxrisk.envs.return_augmentation import ReturnAugmentedEnv
from jaxrisk.envs.simulator import Simulator
from jaxrisk.io.npz import read_arrays
from jaxrisk.networks.custom import Module, Network, convert_to_network
from jaxrisk.networks.mlp import MLP
from jaxrisk.policies.adaptive import AdaptivePolicy
from jaxrisk.policies.neural import NetworkPolicy
from jaxrisk.policies.normalized import NormalizedPolicy
from jaxrisk.policies.storage import ADAPTIVE_ARRAYS, FORMAT_VERSIONS, LABEL_KEYS, NORMALIZED_KEYS
from jaxrisk.policies.tabular import TabularPolicy
from jaxrisk.policies.trained import TrainedPolicy
from jaxrisk.policies.trained_network import TrainedNetworkPolicy, check_observations

StoredArrays = Mapping[str, np.ndarray]


def load_policy(
    path: str | os.PathLike[str], model: Model | Problem | TransitionLog, network: Module = None
) -> TrainedPolicy:
    """Load a saved policy, and check that it can act in `model`.

    Args:
      path: An .npz file that a policy's `save` method wrote, or a table with the columns `state`,
        `action`, `probability` and optionally `time`.
      model: The model, problem or log that the policy is for.
      network: The architecture that a simulator's policy was trained with. It is required only if
        that is neither an `MLP` nor the simulator's `network`.

    Returns:
      A policy to call as `policy(state, key, time=0, earned=0.0)`: a `TabularPolicy` for a table,
      or for an .npz file an `AdaptivePolicy` (tabular model) or a `TrainedNetworkPolicy`
      (simulator).

    Raises:
      InputError: If the file is unreadable, damaged or in a newer format, if the policy does not
        match the model's states, observations or actions, or if `network` is required and missing.
    """
    model = get_structure(model)
    path = os.fspath(path)
    if not path.lower().endswith(".npz"):
        return _load_tabular_policy(path, model)
    arrays = read_arrays(Path(path))
    with prefix_errors(path):
        _check_format_version(arrays)
        # Only an `AdaptivePolicy` stores the array `choice`, which holds its `row_indices`.
        is_adaptive = "choice" in arrays
        if is_adaptive and not has_discrete_observations(model.problem):
            raise InputError("this is a policy for a table, but model is a simulator")
        if not is_adaptive and has_discrete_observations(model.problem):
            raise InputError("this is a policy for a simulator, but model is a table")
        try:
            if is_adaptive:
                return _build_adaptive_policy(arrays, model)
            return _build_network_policy(arrays, model.problem, network)
        except InputError:
            raise
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"the file is damaged: {type(error).__name__}: {error}") from None


def _load_tabular_policy(path: str, model: Model) -> TabularPolicy:
    from jaxrisk.io.policy_table import read_policy_table  # pandas is slow to import.

    if not has_discrete_observations(model.problem):
        raise InputError(
            f"path must be an .npz file, as solve saves it, for a simulator's policy; got '{path}'"
        )
    return TabularPolicy.from_probabilities(model, read_policy_table(path, model))


def _check_format_version(arrays: StoredArrays) -> None:
    if "policy_format" not in arrays:
        raise InputError("the file is not a saved policy: it has no policy_format array")
    if arrays["policy_format"].tolist() not in FORMAT_VERSIONS:
        raise InputError(
            f"policy_format is {arrays['policy_format']}, but this version of jaxrisk reads "
            f"up to {FORMAT_VERSIONS[-1]}; install a newer jaxrisk"
        )


def _build_adaptive_policy(arrays: StoredArrays, model: Model) -> AdaptivePolicy:
    labels = Labels(*(tuple(arrays[key].tolist()) for key in LABEL_KEYS))
    fields = {}
    for key, stored in ADAPTIVE_ARRAYS.items():
        array = arrays[key]
        is_empty = not array.size and key != "edges"  # A single level has no edges.
        if array.ndim != stored.ndim or is_empty or not np.isfinite(array).all():
            raise ValueError(f"{key} must be a nonempty {stored.ndim}-D array of finite numbers")
        fields[stored.field] = array
    policy = AdaptivePolicy(**fields, labels=labels)
    _check_adaptive_arrays(policy)
    policy.check_compatible(model)
    return policy


def _check_adaptive_arrays(policy: AdaptivePolicy) -> None:
    """Raise ValueError if the arrays are inconsistent. Messages name the stored keys."""
    component_count, _, state_count, _ = policy.row_indices.shape
    row_count, action_count = policy.probabilities.shape
    if not len(policy.mixture_weights) == len(policy.thresholds) == component_count:
        raise ValueError("shares, thresholds and choice must have the same length")
    if state_count != len(policy.labels.states) or action_count != len(policy.labels.actions):
        raise ValueError("the shapes of choice and probabilities must match states and actions")
    if policy.row_indices.dtype.kind != "u" or policy.row_indices.max() >= row_count:
        raise ValueError(f"choice must contain unsigned integers less than {row_count}")
    if (policy.scale <= 0).any():
        raise ValueError("scale must be positive")
    for probabilities in (policy.mixture_weights, policy.probabilities):
        if (probabilities < 0).any() or not np.allclose(probabilities.sum(axis=-1), 1):
            raise ValueError("shares and probabilities must be nonnegative and sum to 1")


def _build_network_policy(
    arrays: StoredArrays, simulator: Simulator, network: Module
) -> TrainedNetworkPolicy:
    # A stored horizon of 0 means that there is no horizon.
    check_observations(simulator, len(arrays["unit"]), int(arrays["horizon"]) or None)
    problem: Simulator | ReturnAugmentedEnv
    problem = dataclasses.replace(
        simulator, feature_offset=arrays["origin"], feature_scale=arrays["unit"]
    )
    if "threshold" in arrays:
        threshold = float(arrays["threshold"])
        surplus_scale = float(arrays["spread"])
        problem = ReturnAugmentedEnv(problem, threshold, surplus_scale, 1)

    if "layers" in arrays:
        network = configure(MLP(), {key: arrays[key] for key in ("layers", "units")})
    network = network or simulator.network
    if network is None:
        raise InputError(
            "this policy needs the network that it was trained with; pass it as network to "
            "load_policy or to the simulator"
        )

    network = convert_to_network(network)
    if NORMALIZED_KEYS[0] in arrays:
        normalized_policy = NormalizedPolicy(network)
        extra_leaves = [arrays[key] for key in NORMALIZED_KEYS]
        params = _read_weights(arrays, normalized_policy.init(problem), extra_leaves)
        return TrainedNetworkPolicy(problem, normalized_policy, params)

    policy = NetworkPolicy(network)
    params = policy.init(problem)
    reference = policy.compute_weights(params, problem)
    weights = _read_weights(arrays, reference)
    if isinstance(network, Network):
        # The stored weights become the reference, so that those that are not trained are kept too.
        stored = network.on(problem).restore_weights(weights.network, get_observation_size(problem))
        policy = NetworkPolicy(dataclasses.replace(network, init=lambda key, inputs: stored))
        reference = reference._replace(network=weights.network)
    # The parameters are the offsets from the reference weights, in units of `network.scale`.
    offsets = ravel_pytree(weights)[0] - ravel_pytree(reference)[0]
    return TrainedNetworkPolicy(problem, policy, np.asarray(offsets) / network.scale)


def _read_weights(
    arrays: StoredArrays, template: ArrayTree, extra_leaves: Sequence[np.ndarray] = ()
) -> ArrayTree:
    """Return the stored weights, followed by `extra_leaves`, in the structure of `template`."""
    leaf_count = sum(key.startswith("weights_") for key in arrays)
    leaves = [*(arrays[f"weights_{index}"] for index in range(leaf_count)), *extra_leaves]
    expected_shapes = list(map(np.shape, jax.tree.leaves(template)))
    stored_shapes = list(map(np.shape, leaves))
    if stored_shapes != expected_shapes:
        raise InputError(
            "the stored weights do not fit this simulator's actions or network; expected shapes "
            f"{expected_shapes}, got {stored_shapes}"
        )
    if not all(np.isfinite(leaf).all() for leaf in leaves):
        raise ValueError("all weights must be finite")
    return jax.tree.unflatten(jax.tree.structure(template), leaves)
