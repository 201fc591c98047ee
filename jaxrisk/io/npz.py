"""Reading NumPy .npz files, and building a model from the arrays of an MDP."""

from pathlib import Path

import numpy as np

from jaxrisk.core.cost_names import COST_PREFIX, parse_cost_heading
from jaxrisk.core.errors import InputError, prefix_errors
from jaxrisk.core.ranges import Fraction
from jaxrisk.core.types import Numeric
from jaxrisk.envs.arrays import AxisOrder, from_arrays
from jaxrisk.envs.model import Model
from jaxrisk.io.text import check_archive_size, wrap_read_errors

ARRAY_NAMES = {
    "transitions": ("transitions", "p", "q", "t"),
    "rewards": ("rewards", "reward", "r"),
    "cost": ("costs", "cost"),
    "discount": ("discount", "beta", "gamma"),
    "start": ("start",),
    "s_indices": ("s_indices",),
    "a_indices": ("a_indices",),
}
"""The lowercase array names of every parameter of `from_arrays`, and of a single cost."""


class ArrayFile:
    """The arrays of an MDP, read once from an .npz file.

    Attributes:
      discount: The discount factor that the file stores, or None.
      ignored_arrays: The names of the arrays that were not recognized.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        arrays = read_arrays(path)
        parameters = {alias: name for name, aliases in ARRAY_NAMES.items() for alias in aliases}
        array_names: dict[str, str] = {}
        self.ignored_arrays = []
        for name in arrays:
            parameter = parameters.get(name.lower()) or parse_cost_heading(name)
            if parameter is None:
                self.ignored_arrays.append(name)
            elif array_names.setdefault(parameter, name) != name:
                raise InputError(
                    f"{path}: both {array_names[parameter]} and {name} mean {parameter}; remove "
                    "one of them"
                )
        if not {"transitions", "rewards"} <= array_names.keys():
            raise InputError(f"{path} needs arrays named P and R, but has: {', '.join(arrays)}")
        self._arguments: dict[str, Numeric] = {"costs": {}}
        for parameter, name in array_names.items():
            if parameter.startswith("cost"):
                self._arguments["costs"][parameter.removeprefix(COST_PREFIX)] = arrays[name]
            else:
                self._arguments[parameter] = arrays[name]
        self.discount = self._arguments.pop("discount", None)

    def build_model(self, discount: Fraction, axis_order: AxisOrder | None = None) -> Model:
        """Build the model. `discount` and `axis_order` are passed to `from_arrays`."""
        with prefix_errors(self._path):
            mdp = from_arrays(**self._arguments, discount=discount, axis_order=axis_order)
            return Model.from_problem(mdp)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Return the arrays of an .npz file by name. Pickled objects raise InputError."""
    with wrap_read_errors(path):
        check_archive_size(path)
        with np.load(path, allow_pickle=False) as arrays:
            return {name: np.asarray(arrays[name]) for name in arrays}
