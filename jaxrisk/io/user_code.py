"""Importing an object, such as a problem, from the user's Python module."""

import importlib
import operator
import re
import sys
from pathlib import Path
from typing import Any

from jaxrisk.core.errors import wrap_user_errors


def is_object_reference(source: str) -> bool:
    """Return whether `source` has the form `module:object` or `path/file.py:object`."""
    return bool(re.fullmatch(r"([\w.]+|.+\.py):[^\W\d][\w.]*", source))


def import_object(reference: str) -> Any:
    """Import the module in `module:object` or `path/file.py:object`, and return the object.

    A module name is searched for in the working directory before the rest of `sys.path`.

    Raises:
      InputError: If the import fails or the module lacks the object.
    """
    module_name, _, object_name = reference.rpartition(":")
    path = Path(module_name)
    is_file_path = path.suffix == ".py"
    directory = Path()
    if is_file_path:
        directory = path.parent
        module_name = path.stem
    search_path = str(directory.resolve())
    sys.path.insert(0, search_path)
    try:
        with wrap_user_errors(reference):
            importlib.invalidate_caches()
            module = importlib.import_module(module_name)
            if is_file_path and Path(module.__file__ or "").resolve() != path.resolve():
                raise ImportError(
                    f"the module name {module_name} resolves to {module.__file__}, not {path}; "
                    "check the path, or rename the file"
                )
            return operator.attrgetter(object_name)(module)
    finally:
        sys.path.remove(search_path)
