"""Discretization of the Gaussian noise on a model's rewards."""

import dataclasses
import math
from typing import NamedTuple, Self

import numpy as np

from jaxrisk.envs.tabular import TabularMDP
from jaxrisk.planning.outcome_table import OutcomeTable
from jaxrisk.planning.ranges import expand_ranges

MAX_NOISE_STDS = 8
"""Reward noise is truncated at this many standard deviations."""
TRUNCATION_MARGIN = 1e-12
"""Exceeds the fraction of the variance that lies beyond that truncation."""


class DiscreteOutcomes(NamedTuple):
    """Outcomes with deterministic rewards, sorted by the state-action index `pair`.

    All fields have the shape [outcomes].
    """

    pair: np.ndarray
    next_state: np.ndarray
    probability: np.ndarray
    reward: np.ndarray

    @classmethod
    def from_mdp(cls, mdp: TabularMDP, bin_count: int, dilate: bool) -> Self:
        """Replace every outcome that has reward noise with several deterministic outcomes.

        Args:
          mdp: The model.
          bin_count: The number of intervals into which the noise is divided.
          dilate: Whether a bin's mass moves to its two edges, which increases the variance,
            instead of to its conditional mean, which decreases it. Both preserve the mean.
        """
        if mdp.reward_noise is None:
            return cls(mdp.pair, mdp.next_state, mdp.probability, mdp.reward)
        noise, mass = _discretize_standard_normal(bin_count, dilate)
        outcome, atom, weight = _expand_noisy_outcomes(mdp.reward_noise > 0, mass)
        return cls(
            mdp.pair[outcome],
            mdp.next_state[outcome],
            mdp.probability[outcome] * weight,
            mdp.reward[outcome] + mdp.reward_noise[outcome] * noise[atom],
        )


def add_discrete_noise(table: OutcomeTable, bin_count: int) -> OutcomeTable:
    """Return `table` with its noise dilated into outcomes, as in `DiscreteOutcomes.from_mdp`.

    The result's `noise_variance` is the variance that the dilation has added.
    """
    noise, mass = _discretize_standard_normal(bin_count, dilate=True)
    outcome, atom, weight = _expand_noisy_outcomes(table.noise_variance > 0, mass)
    variance = table.noise_variance[outcome]
    return dataclasses.replace(
        table,
        row=table.row[outcome],
        next_state=table.next_state[outcome],
        probability=table.probability[outcome] * weight,
        reward=table.reward[outcome] + np.sqrt(variance) * noise[atom],
        noise_variance=variance * (mass @ noise**2 - 1 + TRUNCATION_MARGIN),
    )


def _expand_noisy_outcomes(is_noisy: np.ndarray, mass: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the original outcome, the atom and the conditional probability of each new outcome."""
    atom_counts = np.where(is_noisy, len(mass), 1)
    outcome, atom = expand_ranges(np.zeros_like(atom_counts), atom_counts)
    return outcome, atom, np.where(is_noisy[outcome], mass[atom], 1)


def _discretize_standard_normal(bin_count: int, dilate: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the values and the probabilities of the atoms."""
    from scipy.special import ndtr

    # sinh makes the bins narrowest near 0. With the range ±3, the outermost are up to 10× wider.
    edges = MAX_NOISE_STDS * np.sinh(np.linspace(-3, 3, bin_count + 1)) / np.sinh(3)
    mass = np.diff(ndtr(edges))
    # Differences of the CDF lose precision in the upper tail, so its masses mirror the lower tail.
    mass = np.where(edges[1:] > 0, mass[::-1], mass)
    bin_means = -np.diff(np.exp(-(edges**2) / 2)) / math.sqrt(2 * math.pi) / mass
    if not dilate:
        return bin_means, mass
    upper_mass = mass * (bin_means - edges[:-1]) / np.diff(edges)
    return edges, np.append(mass - upper_mass, 0) + np.append(0, upper_mass)
