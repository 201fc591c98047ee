"""The ranges, ticks and colors that the plots of tabular and network policies share."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from jaxrisk.envs.model import Model
from jaxrisk.evaluation.policy_caller import PolicyArguments, build_calling_spec
from jaxrisk.policies.spec import PolicySpec
from jaxrisk.policies.trained import TrainedPolicy
from jaxrisk.rollout.parallel import collect_parallel_steps, start_episodes

VISIT_SHAPE = 256, 16
"""The steps and the environments of the simulation that finds the ranges of the inputs."""
GRID_SIZE = 48
MAX_TICKS = 30
MAX_LABEL_LENGTH = 24
MAX_SERIES = 10


def sample_visits(model: Model, policy: TrainedPolicy) -> Any:
    """Return the arguments with which `policy` is called in a short simulation."""
    step_count, env_count = VISIT_SHAPE

    def simulate(spec: PolicySpec, key: jax.Array) -> PolicyArguments:
        progress = start_episodes(spec.problem, key, env_count)
        _, steps = collect_parallel_steps(*spec, progress, jax.random.fold_in(key, 1), step_count)
        return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), steps.transitions.state)

    spec = build_calling_spec(model.problem, policy)
    return jax.device_get(jax.jit(simulate)(spec, jax.random.key(0)))


def make_grid(values: np.ndarray) -> np.ndarray:
    low, high = np.quantile(values, [0.005, 0.995])
    padding = 0 if low < high else 1
    return np.linspace(low - padding, high + padding, GRID_SIZE)


def draw_likely_actions(
    axes: Axes, probabilities: np.ndarray, labels: Sequence[str], **options: Any
) -> None:
    """Color each cell of `probabilities` [rows, columns, actions] by its most likely action."""
    action_count = probabilities.shape[-1]
    palette = colormaps["tab10"](np.arange(action_count))
    if action_count > MAX_SERIES:
        palette = colormaps["turbo"](np.linspace(0, 1, action_count))
    colors = palette[probabilities.argmax(axis=-1)]
    colors[..., -1] = probabilities.max(axis=-1).clip(max=1)
    axes.imshow(colors, aspect="auto", interpolation="nearest", **options)
    axes.grid(False)
    if labels and not axes.figure.legends:
        shown = _select_ticks(action_count, MAX_SERIES)
        handles = [Patch(color=palette[index]) for index in shown]
        names = [labels[index][:MAX_LABEL_LENGTH] for index in shown]
        axes.figure.legend(handles, names, title="action", loc="outside right upper")


def _select_ticks(count: int, max_count: int) -> list[int]:
    return list(range(0, count, -(-count // max_count)))


def set_ticks(axis: Any, labels: Sequence[str]) -> None:
    ticks = _select_ticks(len(labels), MAX_TICKS)
    axis.set_ticks(ticks, [labels[index][:MAX_LABEL_LENGTH] for index in ticks])
