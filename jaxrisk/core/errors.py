"""The exception for invalid input, and functions that build its messages."""

import contextlib
import difflib
import sysconfig
import traceback
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

MAX_LISTED_NAMES = 16
_LIBRARY_PATH_PREFIXES = (
    "<",  # Frames without a file, such as "<frozen importlib._bootstrap>".
    str(Path(__file__).parents[1]),
    sysconfig.get_path("stdlib"),
    sysconfig.get_path("purelib"),
)


class InputError(ValueError):
    """A file, model, setting or argument is invalid. The message names it and gives the reason."""


def build_unknown_name_error(category: str, name: str, valid_names: Iterable[str]) -> InputError:
    """Build the error for a `name` outside `valid_names`, suggesting the closest valid name.

    `category` says what the names denote, such as "setting".
    """
    valid_names = list(valid_names)
    # Prefer dotted names with the same last component: difflib rates `scale` as dissimilar to
    # `actor.step.scale`.
    suffix = "." + name.rpartition(".")[2]
    suffix_matches = [candidate for candidate in valid_names if candidate.endswith(suffix)]
    if suffix_matches:
        suggestions = difflib.get_close_matches(name, suffix_matches, n=1, cutoff=0)
    else:
        suggestions = difflib.get_close_matches(name, valid_names, n=1, cutoff=0.5)
    if suggestions:
        return InputError(f"unknown {category} '{name}'; did you mean '{suggestions[0]}'?")
    choices = ", ".join(valid_names[:MAX_LISTED_NAMES])
    if len(valid_names) > MAX_LISTED_NAMES:
        choices += ", ..."
    return InputError(f"unknown {category} '{name}'; choose from: {choices}")


def check_feature_shape(name: str, shape: tuple[int, ...], leading_shape: tuple[int, ...]) -> None:
    """Raise `InputError` unless `shape` is `(*leading_shape, width)` with a positive width."""
    if shape[:-1] != leading_shape or not shape[-1]:
        expected = ", ".join(map(str, leading_shape))
        raise InputError(
            f"{name} features need the shape ({expected}, width) with width >= 1; got {shape}"
        )


def get_registered(category: str, name: object, registry: Mapping[str, T]) -> T:
    """Look up `name` in `registry`, ignoring case, or raise `InputError` with a suggestion."""
    key = str(name).strip().lower()
    if key not in registry:
        raise build_unknown_name_error(category, key, registry)
    return registry[key]


@contextlib.contextmanager
def prefix_errors(prefix: object) -> Iterator[None]:
    """Prepend `prefix`, such as a file's path, to the message of an `InputError` in the block."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{prefix}: {error}") from None


@contextlib.contextmanager
def wrap_user_errors(name: str) -> Iterator[None]:
    """Convert an exception from the user's code `name` to an `InputError` with its source line."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        user_frames = [
            frame
            for frame in traceback.extract_tb(error.__traceback__)
            if not frame.filename.startswith(_LIBRARY_PATH_PREFIXES)
        ]
        location = ""
        if user_frames:
            location = f" at {user_frames[-1].filename}, line {user_frames[-1].lineno}"
        summary = str(error).strip().partition("\n")[0]
        raise InputError(f"{name} failed{location}: {type(error).__name__}: {summary}") from error
