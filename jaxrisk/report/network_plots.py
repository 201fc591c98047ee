"""Plots a network policy as slices over its inputs."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxrisk.core.errors import get_registered
from jaxrisk.envs.model import Model
from jaxrisk.envs.simulator import Simulator, compute_feature_vector
from jaxrisk.envs.spaces import Box
from jaxrisk.policies.trained_network import TrainedNetworkPolicy
from jaxrisk.report.policy_axes import (
    GRID_SIZE,
    MAX_SERIES,
    draw_likely_actions,
    make_grid,
    sample_visits,
)

NOISE_SAMPLES = 32
MAX_SLICES = 4
MAX_RANKED_INPUTS = 64
CONTEXT_NAMES = "time", "earned"


class ActionSlices:
    """A policy's actions as some inputs vary over their visited ranges, with the others fixed.

    Attributes:
      labels: The names of the inputs.
      is_continuous: Whether a slice holds mean actions. Otherwise it holds the frequencies of the
        first discrete action.
    """

    def __init__(self, model: Model, policy: TrainedNetworkPolicy) -> None:
        simulator = policy.simulator
        space = simulator.actions
        self.labels = _list_input_names(simulator)
        self.is_continuous = isinstance(space, Box)
        visits = sample_visits(model, policy)
        features = jax.vmap(compute_feature_vector, (None, 0))(simulator.dynamics, visits.state)
        self._inputs = np.column_stack([features, visits.time, visits.earned])
        key = jax.random.key(1)
        noise = policy.parametric_policy.sample_noise(policy.problem, key, NOISE_SAMPLES)

        def average_action(point: jax.Array) -> jax.Array:
            actions = jax.vmap(policy.act_on_features, (None, None, None, 0))(
                point[:-2], point[-2], point[-1], noise
            ).reshape(NOISE_SAMPLES, -1)
            if not isinstance(space, Box):
                actions = jax.nn.one_hot(actions[:, 0], space.count)
            return actions.mean(axis=0)

        self._average_actions = jax.jit(jax.vmap(average_action))

    def make_grid(self, index: int) -> np.ndarray:
        """Return the values of the input `index` that a slice covers."""
        return make_grid(self._inputs[:, index])

    def compute_slice(self, *indices: int) -> np.ndarray:
        """Return the actions on the grid of the inputs `indices`, along a last axis."""
        grids = np.meshgrid(*map(self.make_grid, indices))
        points = np.tile(np.median(self._inputs, axis=0), (grids[0].size, 1))
        points[:, indices] = np.column_stack([grid.ravel() for grid in grids])
        rows = points.reshape(-1, GRID_SIZE, points.shape[1])  # All calls have one shape.
        return np.array([self._average_actions(row) for row in rows]).reshape(*grids[0].shape, -1)

    def rank_inputs(self) -> list[int]:
        """Return the indices of up to `MAX_SLICES` inputs, which affect the actions most."""
        varying = np.flatnonzero(np.ptp(self._inputs, axis=0))[-MAX_RANKED_INPUTS:].tolist() or [0]
        effects = {index: self.compute_slice(index).std(axis=0).sum() for index in varying}
        indices = sorted(varying, key=lambda index: -effects[index])[:MAX_SLICES]
        return [index for index in indices if effects[index] > 1e-6] or indices[:1]


def plot_network_policy(
    figure: Figure, model: Model, policy: TrainedNetworkPolicy, names: Sequence[str]
) -> str:
    """Draw `policy` over the inputs `names`, or the most influential ones, and return a caption."""
    slices = ActionSlices(model, policy)
    indices = resolve_input_names(policy.simulator, names) or slices.rank_inputs()
    heights = [2.6, 3.4] if len(indices) > 1 else [2.6]
    figure.set_size_inches(8, sum(heights))
    rows = figure.add_gridspec(len(heights), height_ratios=heights)
    (panels,) = rows[0].subgridspec(1, len(indices)).subplots(sharey=True, squeeze=False)
    for axes, index in zip(panels, indices, strict=True):
        lines = axes.plot(slices.make_grid(index), slices.compute_slice(index)[:, :MAX_SERIES])
        axes.set_xlabel(slices.labels[index])
    panels[0].set_ylabel("mean action" if slices.is_continuous else "probability")
    if len(lines) > 1:
        labels = [f"action {index}" for index in range(len(lines))]
        figure.legend(lines, labels, loc="outside right upper")
    if len(indices) > 1:
        _draw_action_map(figure.add_subplot(rows[1]), slices, *indices[:2])
    return (
        "Each input varies over the range that the policy visits, with the others at their medians."
    )


def resolve_input_names(simulator: Simulator, names: Sequence[str]) -> list[int]:
    """Return indices into `_list_input_names`, or raise InputError. A name may be an index."""
    known_names = _list_input_names(simulator)
    indices = {name.lower(): index for index, name in enumerate(known_names)}
    indices |= {str(index): index for index in range(simulator.feature_layout.size)}
    return list(dict.fromkeys(get_registered("feature", name, indices) for name in names))


def _list_input_names(simulator: Simulator) -> list[str]:
    """Return the features' names, such as "x[0]" or a dict's keys, followed by `CONTEXT_NAMES`."""
    structure, shapes = simulator.feature_layout
    leaves = jax.tree.leaves_with_path(jax.tree.unflatten(structure, map(np.empty, shapes)))
    names = []
    for path, leaf in leaves:
        name = jax.tree_util.keystr(path, simple=True, separator=".") or "x"
        name = f"x[{name}]" if name.isdigit() else name
        names += [f"{name}[{index}]" for index in range(leaf.size)] if leaf.size > 1 else [name]
    return [*names, *CONTEXT_NAMES]


def _draw_action_map(axes: Axes, slices: ActionSlices, x_index: int, y_index: int) -> None:
    extent: Any = [end for index in (x_index, y_index) for end in slices.make_grid(index)[[0, -1]]]
    actions = slices.compute_slice(x_index, y_index)
    if slices.is_continuous:
        image = axes.imshow(actions[..., 0], aspect="auto", origin="lower", extent=extent)
        label = "mean action 0" if actions.shape[-1] > 1 else "mean action"
        axes.figure.colorbar(image, label=label)
        axes.grid(False)
    else:
        draw_likely_actions(axes, actions, [], origin="lower", extent=extent)
    axes.set(xlabel=slices.labels[x_index], ylabel=slices.labels[y_index])
