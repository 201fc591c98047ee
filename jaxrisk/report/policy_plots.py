"""Plots a policy: as heat maps for a table, and as slices over its inputs for a network."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from jaxrisk.envs.model import Model
from jaxrisk.policies.adaptive import AdaptivePolicy
from jaxrisk.policies.trained_network import TrainedNetworkPolicy
from jaxrisk.report.network_plots import plot_network_policy
from jaxrisk.report.policy_axes import draw_likely_actions, make_grid, sample_visits, set_ticks


def plot_policy(figure: Figure, model: Model, policy: Any, names: Sequence[str]) -> str:
    """Draw `policy` and return a caption. `names` are the inputs of a network to draw it over."""
    if isinstance(policy, TrainedNetworkPolicy):
        return plot_network_policy(figure, model, policy, names)
    states = np.flatnonzero(~model.terminal_mask)
    states = states if len(states) else np.arange(len(model.labels.states))
    figure.set_size_inches(8, np.clip(1.8 + 0.16 * len(states), 2.4, 6.5))
    if isinstance(policy, AdaptivePolicy):
        caption = _plot_adaptive_policy(figure, model, policy, states)
    elif policy.time_count > 1:
        by_time = policy.probabilities.reshape(policy.time_count, *model.action_mask.shape)
        axes = figure.subplots()
        draw_likely_actions(axes, by_time[:, states].swapaxes(0, 1), model.labels.actions)
        axes.set_xlabel("time")
        caption = "The most likely action at each time. A paler color is a lower probability."
    else:
        axes = figure.subplots()
        probabilities = np.where(model.action_mask, policy.probabilities, np.nan)[states]
        colors = colormaps["Blues"].with_extremes(bad="0.7")
        image = axes.imshow(probabilities, colors, aspect="auto", vmin=0, vmax=1)
        figure.colorbar(image, label="probability")
        set_ticks(axes.xaxis, model.labels.actions)
        axes.set_xlabel("action")
        axes.grid(False)
        caption = "The probability of each action. Gray marks one that is not available."
    set_ticks(figure.axes[0].yaxis, [model.labels.states[state] for state in states.tolist()])
    figure.axes[0].set_ylabel("state")
    return caption


def _plot_adaptive_policy(
    figure: Figure, model: Model, policy: AdaptivePolicy, states: np.ndarray
) -> str:
    visits = sample_visits(model, policy)
    # After a few effective horizons, actions no longer affect the return.
    times = visits.time[model.problem.discount**visits.time > 0.1]
    times = np.unique(np.quantile(times, [0.2, 0.5, 0.9], method="higher"))
    for axes, time in zip(
        figure.subplots(1, len(times), sharey=True, squeeze=False)[0], times, strict=True
    ):
        earned = make_grid(visits.earned[visits.time == time])
        components = np.arange(len(policy.mixture_weights))[:, None, None]
        rows = policy.get_component_row_index(components, states[:, None], time, earned)
        probabilities = np.tensordot(policy.mixture_weights, policy.probabilities[rows], axes=1)
        extent = earned[0], earned[-1], len(states) - 0.5, -0.5
        draw_likely_actions(axes, probabilities, model.labels.actions, extent=extent)
        axes.set(xlabel="return so far", title=f"time {time}")
    return (
        "The most likely action, by the discounted return so far. A paler color is a lower "
        "probability. Not every combination can occur."
    )
