"""Loading a model from a name, a file or a DataFrame, and applying its settings."""

import functools
import inspect
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from jaxrisk.core.errors import (
    InputError,
    build_unknown_name_error,
    get_registered,
    wrap_user_errors,
)
from jaxrisk.core.ranges import Fraction
from jaxrisk.core.settings import validate_value
from jaxrisk.core.types import Numeric
from jaxrisk.envs.average_reward import with_average_reward
from jaxrisk.envs.discounting import MISSING_DISCOUNT_MESSAGE
from jaxrisk.envs.horizon import strip_horizon, with_horizon
from jaxrisk.envs.model import Model
from jaxrisk.envs.outcomes import with_start
from jaxrisk.io.npz import ArrayFile
from jaxrisk.io.user_code import import_object, is_object_reference
from jaxrisk.problems import gymnax
from jaxrisk.problems.access_control import access_control
from jaxrisk.problems.corridor import corridor
from jaxrisk.problems.execution import execution
from jaxrisk.problems.gamble import gamble
from jaxrisk.problems.garnet import garnet
from jaxrisk.problems.gridworld import gridworld
from jaxrisk.problems.gym import from_gymnasium, is_gymnasium_env, load_gym
from jaxrisk.problems.hedging import hedging
from jaxrisk.problems.leqg import leqg
from jaxrisk.problems.portfolio import portfolio
from jaxrisk.problems.traffic import traffic

if TYPE_CHECKING:
    import pandas as pd

ModelFactory: TypeAlias = Callable[..., Any]
"""A function from keyword settings to a model or a problem."""

PROBLEMS: dict[str, ModelFactory] = {
    "access-control": access_control,
    "corridor": corridor,
    "execution": execution,
    "gamble": gamble,
    "garnet": garnet,
    "gridworld": gridworld,
    "hedging": hedging,
    "leqg": leqg,
    "portfolio": portfolio,
    "traffic": traffic,
}
"""The built-in problems, by name."""


def load(source: "str | os.PathLike[str] | pd.DataFrame", **settings: Any) -> Model:
    """Load a model from a built-in problem, a file, a DataFrame or Python code.

    Args:
      source: One of the following.

        - The name of a built-in problem, such as "gamble".
        - A transition table: a DataFrame, or the path of a delimited text file (which may be
          compressed), an Excel workbook or a Parquet file.
        - The path of an .npz file of transition and reward arrays.
        - "gym/ID" for a Gymnasium environment, or "gymnax/ID" for a gymnax environment.
        - "module:object" or "path/file.py:object", where the object is a problem, a Gymnasium
          environment, or a function that returns one. The module is imported, so its code runs.
      **settings: The settings below, and any parameter of the built-in problem or of the function.
        A value of None selects the default.

        - discount: The discount factor, from 0 to 1. A file that stores none requires it, unless
          `horizon` is set, which makes it 1 by default, or `average` is.
        - start: The label of the initial state, or the path of a file with an initial
          distribution. A table starts in its first state by default.
        - horizon: The number of steps after which an episode ends.
        - average: If True, the criterion is the long-run average reward per step. It excludes
          `discount` and `horizon`.
        - model: The name of the model to load, if the table contains several.
        - axis_order: "action-first", "state-first" or "action-last", if the shape of the
          transition array in an .npz file is ambiguous.

    Returns:
      The problem, with the labels of its states and actions.

    Raises:
      InputError: If `source` is unknown, unreadable or malformed, if the user's code fails, or if
        a setting is unknown, missing or out of range.
    """
    return open_source(source).load(**settings)


class ModelSource(NamedTuple):
    """An opened source of models. A file is read once, however many models are built from it.

    Attributes:
      factory: Builds a model from settings.
      model_names: The names of the models in a transition table.
      discount: The discount factor that an .npz file stores, or None.
      ignored_columns: The unrecognized columns of a table, or arrays of an .npz file.
    """

    factory: ModelFactory
    model_names: Sequence[str] = ()
    discount: Numeric | None = None
    ignored_columns: Sequence[str] = ()

    def load(self, **settings: Any) -> Model:
        """Build a model with the `settings` that `jaxrisk.load` documents."""
        if settings.get("discount") is None and not settings.get("average"):
            settings["discount"] = self.discount
        return _build_model(self.factory, settings)


def open_source(source: "str | os.PathLike[str] | pd.DataFrame") -> ModelSource:
    """Resolve a `source` as `jaxrisk.load` documents it, and read it if it is a file."""
    if not isinstance(source, str | os.PathLike):
        if not hasattr(source, "to_csv"):
            raise InputError(
                f"source must be a name, a path or a DataFrame; got {type(source).__name__}"
            )
        return _open_table(source)

    path = Path(source)
    name = os.fspath(source)
    # Unlike Path.is_file, this does not raise for a name that is too long to be a path.
    is_file = os.path.isfile(path)  # noqa: PTH113
    if is_object_reference(name) and not is_file:
        return ModelSource(_import_factory(name))
    if name.startswith("gymnax/") and not is_file:
        return ModelSource(functools.partial(gymnax.load_gymnax, name.removeprefix("gymnax/")))
    is_bare_name = path.name == name and not path.suffix
    if source in PROBLEMS or (is_bare_name and not is_file):
        return ModelSource(get_registered("problem or file", source, PROBLEMS))
    if name.startswith("gym/") and not is_file:
        return ModelSource(functools.partial(load_gym, name.removeprefix("gym/")))
    if path.suffix.lower() == ".npz":
        file = ArrayFile(path)
        return ModelSource(
            file.build_model, discount=file.discount, ignored_columns=file.ignored_arrays
        )
    return _open_table(path)


def _open_table(source: "Path | pd.DataFrame") -> ModelSource:
    from jaxrisk.io.transitions import TransitionTable  # pandas is slow to import.

    table = TransitionTable(source)
    return ModelSource(table.build_model, table.model_names, ignored_columns=table.ignored_columns)


def _import_factory(reference: str) -> ModelFactory:
    """Import a user's problem or function, as a factory whose failures raise InputError."""
    imported = import_object(reference)
    factory = imported if callable(imported) else lambda: imported

    @functools.wraps(factory)
    def call_factory(**settings: Any) -> Any:
        with wrap_user_errors(reference):
            return factory(**settings)

    return call_factory


def _build_model(factory: ModelFactory, settings: dict[str, Any]) -> Model:
    """Call `factory` with the settings that it takes, and apply the others to its result."""
    arguments = {name: value for name, value in settings.items() if value is not None}
    start = arguments.pop("start", None)
    horizon = arguments.pop("horizon", None)
    average = validate_value("average", bool, arguments.pop("average", False))
    if average and (horizon is not None or "discount" in arguments):
        raise InputError(
            "the average reward takes neither a discount nor a horizon; got "
            f"discount={arguments.get('discount')}, horizon={horizon}"
        )

    if factory is hedging and _is_table(arguments.get("paths")):
        arguments["paths"] = _read_price_paths(arguments["paths"])

    discount_parameter = inspect.signature(factory).parameters.get("discount")
    # A factory without that parameter sets a discount itself, which is replaced afterward.
    discount_override = None if discount_parameter else arguments.pop("discount", None)
    arguments = _validate_arguments(factory, arguments)
    default_discount = discount_parameter.default if discount_parameter else 1.0
    if "discount" not in arguments and not isinstance(default_discount, int | float):
        if horizon is not None or average:
            arguments["discount"] = 1.0
        elif default_discount is not None:
            raise InputError(MISSING_DISCOUNT_MESSAGE)

    problem = factory(**arguments)
    if is_gymnasium_env(problem):
        problem = from_gymnasium(problem, discount=discount_override)
    model = Model.from_problem(problem)
    if discount_override is not None:
        discount = validate_value("discount", Fraction, discount_override)
        model = model._replace(problem=model.problem.with_discount(discount))
    if start is None and horizon is None and not average:
        return model
    return _apply_episode_settings(model, start, horizon, average)


def _is_table(source: object) -> bool:
    return isinstance(source, str | os.PathLike) or hasattr(source, "columns")


def _read_price_paths(source: "str | os.PathLike[str] | pd.DataFrame") -> Numeric:
    from jaxrisk.io.prices import read_price_paths  # pandas is slow to import.

    return read_price_paths(Path(source) if isinstance(source, str | os.PathLike) else source)


def _validate_arguments(factory: ModelFactory, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return `arguments`, validated against the names and annotations of `factory`'s parameters."""
    parameters = inspect.signature(factory).parameters
    accepts_any_keyword = any(
        parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()
    )
    is_user_function = hasattr(factory, "__wrapped__")  # Its annotations are not checked.
    validated = dict(arguments)
    for name, value in arguments.items():
        if name not in parameters and not accepts_any_keyword:
            known_names = [*parameters, "start", "horizon", "average"]
            raise build_unknown_name_error("problem setting", name, known_names)
        # An array argument is annotated as Any, and its factory checks it.
        if name in parameters and not is_user_function and parameters[name].annotation is not Any:
            validated[name] = validate_value(name, parameters[name].annotation, value)
    return validated


def _apply_episode_settings(
    model: Model, start: str | int | os.PathLike[str] | None, horizon: int | None, average: bool
) -> Model:
    """Set the initial distribution, and then the horizon or the average-reward criterion."""
    if horizon is None:
        horizon = model.problem.horizon
    problem = strip_horizon(model.problem)
    if start is not None:
        from jaxrisk.io.start import read_start  # pandas is slow to import.

        if not model.is_known:
            raise InputError(
                "a simulator takes no start, because its reset function sets the initial state; "
                f"got start={start!r}"
            )
        problem = with_start(problem, read_start(str(start), model.labels))
    if average:
        problem = with_average_reward(problem)
    elif horizon is not None:
        problem = with_horizon(problem, horizon)
    return model._replace(problem=problem)
