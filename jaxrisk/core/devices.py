"""The devices of this process. No other module asks JAX which platform it runs on."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from jaxrisk.core.memory import get_host_memory

FLOAT64_PLATFORMS = "cpu", "gpu"


class DeviceProfile(NamedTuple):
    """The local devices of one platform.

    Attributes:
      platform: JAX's name for it, such as "cpu", "gpu" or "tpu".
      name: The model of the devices.
      devices: The devices.
      memory_bytes: The memory of each accelerator, or of the whole host.
      compute_capability: The version of an NVIDIA GPU's architecture, and otherwise 0.
    """

    platform: str
    name: str
    devices: tuple[Any, ...]
    memory_bytes: int
    compute_capability: float = 0.0

    @property
    def is_cpu(self) -> bool:
        return self.platform == "cpu"

    @property
    def has_float64(self) -> bool:
        return self.platform in FLOAT64_PLATFORMS


def find_host() -> DeviceProfile | None:
    """Return the CPU devices, or None if `JAX_PLATFORMS` excludes them."""
    devices = _list_cpu_devices()
    return DeviceProfile("cpu", "cpu", devices, get_host_memory()) if devices else None


def find_accelerator() -> DeviceProfile | None:
    """Return the devices of JAX's default platform, or None if that is the CPU."""
    devices = tuple(jax.local_devices())
    device = devices[0]
    if device.platform == "cpu":
        return None
    memory_bytes = (device.memory_stats() or {}).get("bytes_limit") or get_host_memory()
    is_nvidia = device.device_kind.startswith(("NVIDIA", "Tesla", "Quadro"))
    capability = float(device.compute_capability) if is_nvidia else 0.0
    return DeviceProfile(device.platform, device.device_kind, devices, memory_bytes, capability)


def get_default_device() -> Any:
    """Return the device that `jax.default_device` has set in this thread, or None."""
    device = jax.config.values["jax_default_device"]
    return jax.local_devices(backend=device)[0] if isinstance(device, str) else device


@contextlib.contextmanager
def prefer_host(needs_float64: bool = False) -> Iterator[None]:
    """Run on the CPU, unless an enclosing `jax.default_device` has chosen a suitable device.

    Work outside of training consists of many small calls, which an accelerator slows down.
    """
    device = get_default_device()
    if device is None or (needs_float64 and device.platform not in FLOAT64_PLATFORMS):
        device = next(iter(_list_cpu_devices()), device)
    with jax.default_device(device):
        yield


def _list_cpu_devices() -> tuple[Any, ...]:
    try:
        return tuple(jax.local_devices(backend="cpu"))
    except RuntimeError:  # `JAX_PLATFORMS` names only other platforms.
        return ()
