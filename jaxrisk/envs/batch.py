"""Stacking of equally sized problems along a leading batch axis."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np

from jaxrisk.core.errors import InputError
from jaxrisk.envs import search_tree
from jaxrisk.envs.horizon import FiniteHorizonMDP, KnownModel, strip_horizon
from jaxrisk.envs.protocol import Problem, check_is_problem
from jaxrisk.envs.tabular import TabularMDP


def stack(problems: Sequence[Any]) -> Any:
    """Stack problems into one problem that `jax.vmap` can map over.

    Args:
      problems: A non-empty sequence of problems. Tabular MDPs must have the same numbers of states
        and actions, horizon, criterion, feature shapes and cost names. Their numbers of outcomes
        may differ: shorter lists are padded with outcomes of probability 0. Other problems must
        have the same pytree structure and leaf shapes.

    Returns:
      A problem of the same type, whose leaves have a leading axis of length `len(problems)`.

    Raises:
      InputError: If `problems` is empty, an element is not a problem, or the elements do not match.
    """
    for problem in problems:
        check_is_problem(problem)
    signatures = {get_batch_signature(problem) for problem in problems}
    if len(signatures) != 1:
        raise InputError(
            f"problems must all have one size, criterion, feature shape and set of costs; got "
            f"{signatures}"
        )
    template = problems[0]
    if not isinstance(template, KnownModel):
        return jax.tree.map(lambda *leaves: np.stack(leaves), *problems)
    batch = _stack_tabular([strip_horizon(problem) for problem in problems])
    if isinstance(template, FiniteHorizonMDP):
        return dataclasses.replace(template, mdp=batch)
    return batch


def get_batch_signature(problem: Problem) -> tuple[Hashable, ...]:
    """Return the properties that problems must have in common to be stacked."""
    if not isinstance(problem, KnownModel):
        leaves, structure = jax.tree.flatten(problem)
        return structure, *map(np.shape, leaves)
    mdp = strip_horizon(problem)
    feature_shapes = str(jax.tree.map(np.shape, mdp.features))
    return *mdp.action_mask.shape, problem.horizon, mdp.average, feature_shapes, *mdp.cost_names


def _stack_tabular(mdps: Sequence[TabularMDP]) -> TabularMDP:
    outcome_depth = max(len(mdp.outcome_tree) for mdp in mdps)
    start_depth = max(len(mdp.start_tree) for mdp in mdps)
    aligned_mdps = [
        dataclasses.replace(
            mdp,
            outcome_tree=search_tree.pad_to_depth(mdp.outcome_tree, outcome_depth),
            start_tree=search_tree.pad_to_depth(mdp.start_tree, start_depth),
            discount=float(mdp.discount),
        )
        for mdp in mdps
    ]
    return jax.tree.map(_stack_with_padding, *aligned_mdps, is_leaf=lambda leaf: leaf is None)


def _stack_with_padding(*leaves: np.ndarray | None) -> np.ndarray | None:
    """Stack arrays, padded with zeros to the largest shape. None stands for an array of zeros."""
    arrays = [np.asarray(leaf) for leaf in leaves if leaf is not None]
    if not arrays:
        return None
    batch = np.zeros((len(leaves), *max(array.shape for array in arrays)), arrays[0].dtype)
    for index, leaf in enumerate(leaves):
        if leaf is not None:
            unpadded_region = (slice(index, index + 1), *map(slice, np.shape(leaf)))
            batch[unpadded_region] = leaf
    return batch
