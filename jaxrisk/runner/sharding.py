"""Maps a function over runs, on several devices and in groups that suit each of them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from annotated_types import Ge
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from jaxrisk.backends.scan import RUNS_PER_CPU_LOOP
from jaxrisk.core import devices
from jaxrisk.core.errors import InputError
from jaxrisk.core.settings import validate_value
from jaxrisk.core.types import ArrayTree

REPLICATED = PartitionSpec()
SHARDED = PartitionSpec("runs")


def map_runs(
    function: Callable[[ArrayTree], ArrayTree], inputs: ArrayTree, vmap_size: int | None = None
) -> ArrayTree:
    """Compute `jax.vmap(function)(inputs)` on all local devices. It works under `jit` and `grad`.

    XLA runs a program on one core for each CPU device, and there is one by default. To use every
    core, call `jax.config.update("jax_num_cpu_devices", os.cpu_count())` before any computation.

    Args:
      function: One run, such as a call of `train` or a loop over `step`.
      inputs: A pytree of arrays with a common leading axis over runs, such as PRNG keys and bounds.
      vmap_size: The number of runs that a device vectorizes. By default it is all of them on an
        accelerator, and at most 4 on a CPU. Pass 1 for a table with thousands of states.

    Returns:
      The results of `function`, stacked along a leading axis.

    Raises:
      InputError: If the arrays in `inputs` do not share a nonempty leading axis.
    """
    inputs = jax.tree.map(jnp.asarray, inputs)
    lengths = {leaf.shape[0] if leaf.ndim else 0 for leaf in jax.tree.leaves(inputs)}
    if len(lengths) != 1 or 0 in lengths:
        shapes = [leaf.shape for leaf in jax.tree.leaves(inputs)]
        raise InputError(
            f"inputs must share a nonempty leading axis over runs; got shapes {shapes}"
        )
    (run_count,) = lengths
    profile = devices.find_accelerator() or devices.find_host()
    assert profile is not None
    runs_per_device = math.ceil(run_count / len(profile.devices))
    vmap_size = validate_value("vmap_size", Annotated[int, Ge(1)] | None, vmap_size)
    vmap_size = vmap_size or (RUNS_PER_CPU_LOOP if profile.is_cpu else runs_per_device)
    # Groups of one size compile once. The last ones are padded with copies of the last run.
    group_count = math.ceil(runs_per_device / vmap_size)
    vmap_size = math.ceil(runs_per_device / group_count)
    indices = jnp.arange(len(profile.devices) * group_count * vmap_size).clip(max=run_count - 1)
    padded = jax.tree.map(lambda leaf: leaf[indices], inputs)
    sharded = shard_runs(lambda _, run: function(run), build_mesh(profile.devices), vmap_size)
    return jax.tree.map(lambda leaf: leaf[:run_count], jax.jit(sharded)(None, padded))


def build_mesh(local_devices: Sequence[Any]) -> Mesh:
    """Return the mesh along whose only axis `SHARDED` splits runs."""
    return Mesh(local_devices, ["runs"])


def shard_runs(function: Callable[..., Any], mesh: Mesh, vmap_size: int) -> Callable[..., Any]:
    """Map `function(shared, run)` over runs. Each device loops over groups of `vmap_size` runs."""

    def run_on_device(shared: ArrayTree, runs: ArrayTree) -> ArrayTree:
        # A `vmap` over one run would only lengthen tracing.
        batch_size = vmap_size if vmap_size > 1 else None
        return lax.map(functools.partial(function, shared), runs, batch_size=batch_size)

    return jax.shard_map(
        run_on_device, mesh=mesh, in_specs=(REPLICATED, SHARDED), out_specs=SHARDED, check_vma=False
    )
