"""The layout of a block: the runs that one compiled call trains, on all local devices.

A run is one independent training run, with its own seed and settings.
"""

import math
from typing import NamedTuple, Self

from jaxrisk.backends.scan import RUNS_PER_GPU_KERNEL
from jaxrisk.core.concurrency import get_cpu_count
from jaxrisk.core.devices import DeviceProfile
from jaxrisk.core.errors import InputError
from jaxrisk.runner.placement import Placement, Workload

CPU_CACHE_BYTES = 2**17
"""The memory budget of the runs that one CPU core vectorizes. More would overflow its cache."""
MAX_CPU_CALL_BYTES = 2**26
MAX_CPU_CALL_TRANSITIONS = 2**26
MAX_CPU_CALL_SECONDS = 10.0
"""A CPU call trains as many runs as these three limits allow, to amortize its dispatch overhead."""
MAX_MEMORY_FRACTION = 0.5
"""The fraction of a device's memory that the runs may use."""


class BlockLayout(NamedTuple):
    """How the runs of one compiled call are vectorized, looped over and sharded.

    Attributes:
      vmap_size: The number of runs that a device vectorizes.
      loop_length: The number of batches of `vmap_size` runs that a device trains in one call.
      thread_count: The number of concurrent calls.
      placement: The devices over which a call is sharded.
    """

    vmap_size: int
    loop_length: int
    thread_count: int
    placement: Placement

    @classmethod
    def from_workload(cls, workload: Workload, placement: Placement) -> Self:
        """Choose a layout on the devices of `placement`.

        Raises:
          InputError: If a single run does not fit in memory.
        """
        profile = placement.profile
        device_count = len(profile.devices)
        run_bytes = workload.run_bytes
        available_bytes = int(MAX_MEMORY_FRACTION * profile.memory_bytes)
        if profile.is_cpu:
            available_bytes //= device_count
        if run_bytes > available_bytes:
            raise InputError(
                f"one run would need about {run_bytes / 2**30:.1f} GiB of memory, but only "
                f"{available_bytes / 2**30:.1f} GiB is available; decrease gradient.directions or "
                "gradient.rollout_length"
            )
        max_runs_per_device = available_bytes // run_bytes
        thread_count = 1
        if profile.is_cpu:
            thread_count = max(1, min(get_cpu_count() // device_count, max_runs_per_device))
            max_runs_per_device = min(
                MAX_CPU_CALL_BYTES // run_bytes,
                MAX_CPU_CALL_TRANSITIONS // workload.run_transitions,
                int(MAX_CPU_CALL_SECONDS / workload.run_seconds),
            )
        runs_per_device = _compute_chunk_size(
            math.ceil(workload.run_count / (thread_count * device_count)), max_runs_per_device
        )
        vmap_size = _compute_chunk_size(runs_per_device, choose_max_vmap_size(workload, profile))
        return cls(vmap_size, math.ceil(runs_per_device / vmap_size), thread_count, placement)

    @property
    def size(self) -> int:
        """The number of runs in one call."""
        return self.vmap_size * self.loop_length * len(self.placement.profile.devices)


def choose_max_vmap_size(workload: Workload, profile: DeviceProfile) -> int:
    """Return how many of the runs one device should vectorize, if its memory allows."""
    if profile.is_cpu:
        # A CPU solves the linear systems of exact gradients one at a time in any case.
        cached_run_count = 1 if workload.reads_model else CPU_CACHE_BYTES // workload.run_bytes
        return max(workload.interleaved_run_count, cached_run_count)
    return max(1, RUNS_PER_GPU_KERNEL // workload.rollout_count)


def _compute_chunk_size(total: int, max_size: int) -> int:
    """Return the size that splits `total` into the fewest equal chunks of up to `max_size`."""
    chunk_count = math.ceil(total / max(1, max_size))
    return math.ceil(total / chunk_count)
