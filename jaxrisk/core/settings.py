"""Lists, validates and replaces the settings of nested components, by dotted name.

A setting is a dataclass field that holds a number, a boolean or a choice. Its annotation states
its valid range, and its dotted path, such as `actor.step.scale`, is its config key. A component can
exclude fields that would have no effect by naming them in a property `unused_fields`.
"""

import abc
import dataclasses
import functools
import operator
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar

import jax
import numpy as np

from jaxrisk.core.errors import InputError, build_unknown_name_error

T = TypeVar("T")
Annotation: TypeAlias = Any
"""A type annotation, such as `Annotated[float, Gt(0)]`."""


class Setting(NamedTuple):
    """One setting of a component.

    Attributes:
      name: The dotted path.
      value: The current value.
      annotation: The type and the valid range.
      static: Whether changing it causes recompilation.
    """

    name: str
    value: Any
    annotation: Annotation
    static: bool = False


class CustomSettings(abc.ABC):
    """Base class of a component whose settings are not simply its fields."""

    @abc.abstractmethod
    def list_settings(self) -> list[Setting]:
        """Return the settings, with names relative to this component."""

    @abc.abstractmethod
    def replace_setting(self, name: str, value: Any) -> Self:
        """Return a copy with one setting replaced, without validating `value`."""


def list_settings(component: Any, prefix: str = "") -> Iterator[Setting]:
    """Yield the settings of `component` and of its nested components. Arrays are not settings."""
    if isinstance(component, CustomSettings):
        for setting in component.list_settings():
            yield setting._replace(name=prefix + setting.name)
        return
    if not dataclasses.is_dataclass(component):
        return
    annotations = get_annotations(component.__class__)
    for field in dataclasses.fields(component):
        if field.name in getattr(component, "unused_fields", ()):
            continue
        value = getattr(component, field.name)
        annotation = annotations[field.name]
        if dataclasses.is_dataclass(value):
            yield from list_settings(value, f"{prefix}{field.name}.")
        elif any(map(_is_setting_type, _list_union_members(annotation))):
            yield Setting(prefix + field.name, value, annotation, "static" in field.metadata)


def configure(component: T, changes: Mapping[str, Any]) -> T:
    """Return a copy of a component with some settings changed.

    Args:
      component: An algorithm, or one of its components.
      changes: New values by dotted name, such as `{"actor.step.scale": 0.1}`. A real-valued
        setting accepts a traced scalar, whose range cannot be checked.

    Returns:
      A component of the same type.

    Raises:
      InputError: If a name is unknown or a value is out of range.
    """
    settings = {setting.name: setting for setting in list_settings(component)}
    for name, value in changes.items():
        if name not in settings:
            raise build_unknown_name_error("setting", name, settings)
        valid_value = validate_value(name, settings[name].annotation, value)
        component = replace_fields(component, {name: valid_value})
    return component


def validate_settings(component: T, prefix: str = "") -> T:
    """Return `component` with each setting range-checked and converted to its annotated type."""
    valid_values = {
        setting.name: validate_value(prefix + setting.name, setting.annotation, setting.value)
        for setting in list_settings(component)
    }
    return replace_fields(component, valid_values)


def replace_fields(component: T, changes: Mapping[str, Any]) -> T:
    """Return a copy of `component` with fields replaced by dotted name, without validation."""
    for name, value in changes.items():
        component = _replace_field(component, name, value)
    return component


def validate_value(name: str, annotation: Annotation, value: Any) -> Any:
    """Return `value` converted to the type in `annotation`. A tracer is returned unchecked.

    Raises:
      InputError: If `value` has another type or is out of range. The message cites `name`.
    """
    import pydantic  # Slow to import.

    members = _list_union_members(annotation)
    object_types = tuple(member for member in members if not _is_setting_type(member))
    if isinstance(value, (jax.core.Tracer, *filter(_is_class, object_types))):
        return value
    if setting_types := [member for member in members if _is_setting_type(member)]:
        annotation = functools.reduce(operator.or_, setting_types)
    if isinstance(value, np.generic | np.ndarray | jax.Array):
        value = value.tolist()
    is_integer_type = getattr(annotation, "__origin__", annotation) is int
    if is_integer_type and isinstance(value, float) and value.is_integer():
        value = int(value)  # A budget is often written as 1e6.
    if typing.get_origin(annotation) is typing.Literal and isinstance(value, str):
        value = value.lower()
    try:
        return _build_validator(annotation)(value, strict=True)
    except pydantic.ValidationError as error:
        rule = error.errors()[0]["msg"].removeprefix("Input ")
        for cls in filter(_is_class, object_types):
            if cls is not types.NoneType and setting_types:
                rule += f", or an instance of {cls.__name__}"
        raise InputError(f"{name} {rule}; got {value!r}") from None


@functools.cache
def get_annotations(cls: type) -> dict[str, Annotation]:
    """Return the annotations of the fields of `cls`, with their ranges."""
    return typing.get_type_hints(cls, include_extras=True)


def _list_union_members(annotation: Annotation) -> tuple[Annotation, ...]:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation) if is_union else (annotation,)


def _is_setting_type(annotation: Annotation) -> bool:
    is_constrained = typing.get_origin(annotation) in (typing.Annotated, typing.Literal)
    return is_constrained or annotation in (bool, int, float)


def _is_class(annotation: Annotation) -> bool:
    return isinstance(annotation, type) and annotation is not Any


@functools.cache
def _build_validator(annotation: Annotation) -> Callable[..., Any]:
    import pydantic

    return pydantic.TypeAdapter(annotation).validate_python


def _replace_field(component: Any, name: str, value: Any) -> Any:
    if isinstance(component, CustomSettings):
        return component.replace_setting(name, value)
    field_name, _, nested_name = name.partition(".")
    if nested_name:
        value = _replace_field(getattr(component, field_name), nested_name, value)
    return dataclasses.replace(component, **{field_name: value})
