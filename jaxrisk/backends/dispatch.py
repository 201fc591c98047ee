"""A primitive that runs a fast back end and differentiates a reference implementation.

JAX cannot differentiate the back ends, which use `custom_vmap`, GPU kernels, and calls that are
marked so that XLA does not inline them (see `cpu_fusion`).

`jax.custom_jvp` cannot supply the derivative: under `grad(jit(vmap(f)))` it assumes that the rule
and the function batch their outputs along the same axes. Here the rule would use `lax.scan`, whose
output batch axes can differ from those of a back end.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.core import AbstractValue
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun, unmapped_aval
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from jaxrisk.core.types import ArrayTree

TreeFunction = Callable[..., ArrayTree]
"""A function from pytrees of arrays to a pytree of arrays."""
FlatFunction = Callable[..., list[Array]]
"""A function from arrays to a list of arrays."""


class Backends(NamedTuple):
    """Implementations with the same results. Each is traced only when it is needed.

    Attributes:
      reference: One that JAX can differentiate.
      cpu: The one for a CPU.
      accelerator: The one for any other device.
    """

    reference: TreeFunction
    cpu: TreeFunction
    accelerator: TreeFunction


def call_backend(backends: Backends, *args: ArrayTree) -> ArrayTree:
    """Call the device's back end, or the reference if `args` are being differentiated.

    No implementation may close over a tracer: see `hoist_tracers`.
    """
    operands, input_treedef = jax.tree.flatten(args)
    traced, output_shapes = jax.make_jaxpr(backends.reference, return_shape=True)(*args)

    def flatten_backend(backend: TreeFunction) -> FlatFunction:
        return lambda *operands: jax.tree.leaves(
            backend(*jax.tree.unflatten(input_treedef, operands))
        )

    outputs = _backend_call_p.bind(
        *operands,
        backends=Backends(jaxpr_as_fun(traced), *map(flatten_backend, backends[1:])),
        avals=tuple(traced.out_avals),
        unbatched=traced,  # This keeps the computation visible in a printed jaxpr.
    )
    return jax.tree.unflatten(jax.tree.structure(output_shapes), outputs)


def hoist_tracers(
    function: TreeFunction, *example_args: ArrayTree
) -> tuple[TreeFunction, list[Array]]:
    """Trace `function` once, and turn the tracers that it closes over into an argument.

    Unlike `jax.closure_convert`, this also hoists tracers that are not being differentiated.

    Returns:
      A function `converted` and a list `tracers`, such that `converted(tracers, *args)` equals
      `function(*args)` for `args` with the shapes and dtypes of `example_args`.
    """
    traced, output_shapes = jax.make_jaxpr(function, return_shape=True)(*example_args)
    jaxpr = traced.jaxpr
    tracers: list[Array] = [value for value in traced.consts if isinstance(value, jax.core.Tracer)]
    concrete = [None if isinstance(value, jax.core.Tracer) else value for value in traced.consts]

    def converted(tracers: list[Array], *args: ArrayTree) -> ArrayTree:
        remaining = iter(tracers)
        constants = [next(remaining) if value is None else value for value in concrete]
        outputs = jax.core.eval_jaxpr(jaxpr, constants, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(output_shapes), outputs)

    return converted, tracers


def _run_on_cpu(*operands: Array, backends: Backends, **_: object) -> list[Array]:
    return backends.cpu(*operands)


def _run_on_accelerator(*operands: Array, backends: Backends, **_: object) -> list[Array]:
    return backends.accelerator(*operands)


def _run_eagerly(*operands: Array, backends: Backends, **_: object) -> list[Array]:
    return lax.platform_dependent(*operands, cpu=backends.cpu, default=backends.accelerator)


def _batch_call(
    axis_data: Any,
    operands: Sequence[Array],
    batch_axes: Sequence[int | None],
    *,
    backends: Backends,
    avals: Sequence[AbstractValue],
    unbatched: ClosedJaxpr,
) -> tuple[list[Array], list[int | None]]:
    """Apply `vmap` to every implementation, with every output batched along axis 0."""
    is_batched = any(axis is not None for axis in batch_axes)
    if is_batched:
        backends = Backends._make(jax.vmap(backend, tuple(batch_axes)) for backend in backends)
        avals = tuple(unmapped_aval(axis_data.size, 0, aval) for aval in avals)
    outputs = _backend_call_p.bind(*operands, backends=backends, avals=avals, unbatched=unbatched)
    return outputs, [0 if is_batched else None] * len(outputs)


def _compute_jvp(
    primals: Sequence[Array],
    tangents: Sequence[Array | ad.Zero],
    *,
    backends: Backends,
    **_: object,
) -> tuple[list[Array], list[Array | ad.Zero]]:
    """Differentiate the reference in forward mode. JAX derives reverse mode by transposition."""
    # An explicit zero tangent would give NaN wherever its partial derivative is infinite.
    nonzero_tangents = {
        index: tangent
        for index, tangent in enumerate(tangents)
        if not isinstance(tangent, ad.Zero) and tangent.dtype != jax.dtypes.float0
    }

    def call_reference(perturbed: dict[int, Array]) -> list[Array]:
        operands = [perturbed.get(index, primal) for index, primal in enumerate(primals)]
        return backends.reference(*operands)

    perturbed = {index: primals[index] for index in nonzero_tangents}
    outputs, output_tangents = jax.jvp(call_reference, (perturbed,), (nonzero_tangents,))
    # Integer, boolean and key outputs have float0 tangents, which support no arithmetic.
    return outputs, [
        ad.Zero(jax.typeof(tangent)) if tangent.dtype == jax.dtypes.float0 else tangent
        for tangent in output_tangents
    ]


_backend_call_p = Primitive("jaxrisk_backend_call")
_backend_call_p.multiple_results = True
_backend_call_p.def_impl(_run_eagerly)
_backend_call_p.def_effectful_abstract_eval(
    lambda *_, backends, avals, unbatched: (avals, unbatched.effects)
)
ad.primitive_jvps[_backend_call_p] = _compute_jvp
batching.fancy_primitive_batchers[_backend_call_p] = _batch_call
mlir.register_lowering(_backend_call_p, mlir.lower_fun(_run_on_accelerator, multiple_results=True))
mlir.register_lowering(_backend_call_p, mlir.lower_fun(_run_on_cpu, multiple_results=True), "cpu")
