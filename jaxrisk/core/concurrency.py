"""Thread-level parallelism. XLA runs a loop on one core, but runs concurrent calls in parallel."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax

from jaxrisk.core.devices import get_default_device

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_in_threads(
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int = 0
) -> list[Result]:
    """Apply `function` to `items` in `thread_count` threads, or in one per core if that is 0."""
    device = get_default_device()

    def call_on_device(item: Item) -> Result:
        with jax.default_device(device):  # A new thread does not inherit it.
            return function(item)

    with ThreadPoolExecutor(thread_count or get_cpu_count()) as pool:
        return list(pool.map(call_on_device, items))


def map_after_first(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Apply `function` to the first item alone, so that it compiles once, and then in threads."""
    return [*map(function, items[:1]), *map_in_threads(function, items[1:])]


def get_cpu_count() -> int:
    """Return the number of cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
