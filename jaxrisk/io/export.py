"""Exports a policy for use without jaxrisk: a network as ONNX, and a lookup table as CSV."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxrisk.core.csv_writer import write_csv
from jaxrisk.core.errors import InputError
from jaxrisk.core.files import write_atomically
from jaxrisk.io.onnx import convert_to_onnx
from jaxrisk.policies.adaptive import AdaptivePolicy
from jaxrisk.policies.tabular import TabularPolicy, build_time_labels
from jaxrisk.policies.trained import TrainedPolicy
from jaxrisk.policies.trained_network import TrainedNetworkPolicy

RULE_COLUMNS = (
    *("component", "component_probability", "time", "state"),
    *("earned_from", "earned_below", "action", "probability"),
)


def export(policy: TrainedPolicy, path: str | os.PathLike[str]) -> None:
    """Write a policy in a format that needs neither jaxrisk nor JAX. See docs/formats.md.

    Args:
      policy: A result of `solve`, `policy_of` or `load_policy`.
      path: The file to create or replace: .onnx for a network, and otherwise .csv.

    Raises:
      InputError: If `policy` is a function, `path` has another extension or cannot be written, or
        the network cannot be converted.
    """
    suffix = get_export_suffix(policy)
    path = Path(path)
    if path.suffix.lower() != suffix:
        raise InputError(f"path must end in {suffix} to export this policy; got '{path}'")
    if isinstance(policy, TrainedNetworkPolicy):
        content = convert_to_onnx(policy)
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(content)
    elif isinstance(policy, AdaptivePolicy):
        write_csv(path, RULE_COLUMNS, _iterate_rules(policy))
    else:
        policy.save(path)


def get_export_suffix(policy: object) -> str:
    """Return the extension of the exported file, or raise InputError if there is no format."""
    if not isinstance(policy, TrainedNetworkPolicy | AdaptivePolicy | TabularPolicy):
        raise InputError(f"only a trained policy can be exported; got {type(policy).__name__}")
    return ".onnx" if isinstance(policy, TrainedNetworkPolicy) else ".csv"


def _iterate_rules(policy: AdaptivePolicy) -> Iterator[tuple]:
    """Yield rows of `RULE_COLUMNS`, in which adjacent levels with equal actions are merged."""
    states, actions = policy.labels
    _, row_time_count, _, level_count = policy.row_indices.shape
    time_count = max(row_time_count, len(policy.scale), len(policy.discounted_values))
    levels = np.arange(level_count)
    for index, weight in enumerate(policy.mixture_weights.tolist()):
        component = policy.get_component(index)
        for time, time_label in enumerate(build_time_labels(time_count, horizon=None)):
            for state, rows in enumerate(component.row_indices[0, min(time, row_time_count - 1)]):
                probabilities = policy.probabilities[rows]
                is_new = np.append(True, np.diff(probabilities, axis=0).any(axis=1))
                starts = component.get_level_start(np.array([state]), time, levels[is_new]).tolist()
                for low, high, row in zip(
                    starts, [*starts[1:], np.inf], probabilities[is_new], strict=True
                ):
                    # A spreadsheet would evaluate the text -inf as a formula.
                    limits = [limit if np.isfinite(limit) else None for limit in (low, high)]
                    prefix = index, weight, time_label, states[state], *limits
                    for action in np.flatnonzero(row).tolist():
                        yield *prefix, actions[action], float(row[action])
