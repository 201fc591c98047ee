"""The keys of policy.npz, which never change, and the function that writes the file."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxrisk.core.files import write_atomically
from jaxrisk.core.types import Numeric

FORMAT_VERSIONS = 1, 2
"""Format 2 adds the arrays of a `NormalizedPolicy`. Every other policy is written as format 1."""
NORMALIZED_KEYS = "bias", "noise", "input_mean", "input_variance"
"""The stored keys of the leaves of `NormalizedParams` that follow the network's weights."""
LABEL_KEYS = ("states", "actions")
"""The stored keys of the fields of `Labels`, in order."""


class StoredArray(NamedTuple):
    """The field that a stored array belongs to, and its number of dimensions."""

    field: str
    ndim: int


ADAPTIVE_ARRAYS = {
    "shares": StoredArray("mixture_weights", ndim=1),
    "thresholds": StoredArray("thresholds", ndim=1),
    "choice": StoredArray("row_indices", ndim=4),
    "probabilities": StoredArray("probabilities", ndim=2),
    "pace": StoredArray("discounted_values", ndim=2),
    "scale": StoredArray("scale", ndim=1),
    "edges": StoredArray("surplus_edges", ndim=1),
}
"""The arrays of an `AdaptivePolicy`, by stored key."""


def write_policy_arrays(path: Path, arrays: Mapping[str, Numeric]) -> None:
    """Write `arrays` and the format version to `path` atomically."""
    version = FORMAT_VERSIONS[-1] if NORMALIZED_KEYS[0] in arrays else FORMAT_VERSIONS[0]
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez_compressed(file, policy_format=version, **arrays)
