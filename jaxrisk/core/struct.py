"""Decorators for components: frozen dataclasses that are registered as pytrees.

Every real-valued field of a component is a leaf, so it can change or be swept without retracing.
A field that determines a shape or a branch is static. A field's annotation states its valid range.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar, cast, dataclass_transform

import jax

T = TypeVar("T")


def static_field(**field_options: Any) -> Any:
    """Declare a field that belongs to the pytree's structure, so that changing it recompiles.

    Args:
      **field_options: Arguments of `dataclasses.field`, such as `default`.

    Returns:
      A dataclass field. Its value must be hashable.
    """
    return dataclasses.field(metadata={"static": True}, **field_options)


@dataclass_transform(frozen_default=True, field_specifiers=(static_field,))
def pytree_dataclass(cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass, and register it as a pytree.

    Args:
      cls: A class with annotated fields. Each is a leaf, unless it is a `static_field`. A field
        annotated as a float, an int or a bool is also a setting.

    Returns:
      `cls`, so that this function can be used as a decorator.
    """
    return register_pytree(dataclasses.dataclass(frozen=True)(cls))


@dataclass_transform(frozen_default=True, field_specifiers=(static_field,))
def callable_pytree_dataclass(cls: type[T]) -> type[T]:
    """Make `cls` a pytree dataclass that is hashed by identity, as `jax.jit(instance)` requires."""
    frozen_cls = dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)
    return register_pytree(frozen_cls)


def register_pytree(
    cls: type[T], data_names: Sequence[str] | None = None, static_names: Sequence[str] = ()
) -> type[T]:
    """Register `cls` as a pytree whose structure differs from that of every other class.

    With `jax.tree_util.register_dataclass`, the structures of two classes with similar fields
    compare equal. After a hash collision, `jit` then runs the program of the other class.

    Args:
      cls: A class whose constructor takes its fields as keywords.
      data_names: The fields that are children. If None, the dataclass gives both lists.
      static_names: The fields that belong to the structure.
    """
    if data_names is None:
        fields = [field for field in dataclasses.fields(cast(Any, cls)) if field.init]
        static_names = [field.name for field in fields if field.metadata.get("static")]
        data_names = [field.name for field in fields if field.name not in static_names]
    keys = [jax.tree_util.GetAttrKey(name) for name in data_names]

    def flatten(instance: T) -> tuple[list[Any], tuple[Any, ...]]:
        static_values = tuple(getattr(instance, name) for name in static_names)
        return [getattr(instance, name) for name in data_names], static_values

    def flatten_with_keys(instance: T) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        children, static_values = flatten(instance)
        return list(zip(keys, children, strict=True)), static_values

    def unflatten(static_values: tuple[Any, ...], children: Iterable[Any]) -> T:
        values = *static_values, *children
        return cls(**dict(zip((*static_names, *data_names), values, strict=True)))

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    return cls
