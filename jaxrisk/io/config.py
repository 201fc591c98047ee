"""Reading a TOML config file as a flat mapping from dotted keys to values."""

import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxrisk.core.errors import InputError, get_registered
from jaxrisk.core.files import PATH_KEYS
from jaxrisk.io.text import read_text
from jaxrisk.io.user_code import is_object_reference

_PACKAGE_DIRECTORY = Path(__file__).parents[1]


def list_bundled_configs() -> dict[str, Path]:
    """Return the paths of the configs that ship with jaxrisk, by name."""
    # A wheel has the configs inside the package; a source checkout has them beside it.
    directory = _PACKAGE_DIRECTORY / "configs"
    if not directory.is_dir():
        directory = _PACKAGE_DIRECTORY.parent / "configs"
    return {path.stem: path for path in sorted(directory.glob("*.toml"))}


def read_config(source: str, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Read a config and apply command-line overrides.

    Args:
      source: The path of a TOML file, or the name of a bundled config. A file that the config
        refers to is searched for in the config's directory before the working directory.
      overrides: `KEY=VALUE` strings, applied in order.

    Returns:
      The settings, by lowercase dotted key.

    Raises:
      InputError: If the file is unreadable, is not TOML or repeats a key, or an override is
        malformed.
    """
    path = Path(source)
    if not path.is_file() and path.name == source and not path.suffix:
        path = get_registered("config", source, list_bundled_configs())
    try:
        document = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None

    config: dict[str, Any] = {}
    for key, value in flatten_config(document):
        if key in config:
            raise InputError(f"{path} sets {key} twice; remove one of the values")
        config[key] = value
    if isinstance(config.get("linked"), list):
        config["linked"] = [
            dict(flatten_config(entry)) if isinstance(entry, dict) else entry
            for entry in config["linked"]
        ]
    config = _resolve_paths(config, path.parent)

    for override in overrides:
        change = parse_override(override)
        key = next(iter(change)).lower()
        # An override replaces both a single value and a range.
        replaced_keys = (key, f"{key}.linear", f"{key}.log", f"{key}.count")
        config = {name: value for name, value in config.items() if name not in replaced_keys}
        config.update(flatten_config(change))
    return config


def parse_override(override: str) -> dict[str, Any]:
    """Parse the `KEY=VALUE` argument of the `--set` option into `{key: value}`."""
    key, separator, text = (token.strip() for token in override.partition("="))
    if not (key and separator and text):
        raise InputError(f"--set takes KEY=VALUE, but got '{override}'")
    try:
        return {key: tomllib.loads(f"value = {text}")["value"]}
    except tomllib.TOMLDecodeError:
        pass
    try:
        return {key: float(text)}  # TOML does not accept .5 or 5. as a number.
    except ValueError:
        return {key: text}  # A string whose quotes the shell removed.


def flatten_config(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield (lowercase dotted key, value) for every leaf of the nested `table`."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from flatten_config(value, f"{prefix}{key.lower()}.")
        else:
            yield prefix + key.lower(), value


def _resolve_paths(value: Any, directory: Path, key: str = "") -> Any:
    """Prefix `directory` to every setting in `PATH_KEYS` that names a file or module in it."""
    if isinstance(value, dict):
        return {name: _resolve_paths(item, directory, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_resolve_paths(item, directory, key) for item in value]
    if not (key.endswith(PATH_KEYS) and isinstance(value, str)):
        return value
    if is_object_reference(value):
        module_name, _, object_name = value.rpartition(":")
        module_path = directory / f"{module_name.removesuffix('.py')}.py"
        if module_path.is_file():
            return f"{module_path}:{object_name}"
    path = directory / value
    return str(path) if path.is_file() else value
