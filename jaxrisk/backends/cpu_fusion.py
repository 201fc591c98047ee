"""Loops in a form that XLA compiles to native code on a CPU. Other loops run 20 times slower.

A loop is fused if XLA compiles all of it into one native function. JAX 0.12 fuses a loop unless its
body, or a call in it, has both an array of over 64 KiB and more than eight kernels or calls.
Earlier releases decide by the size of the whole body.
"""

import functools
import os
from collections.abc import Callable, Iterable, Sequence
from itertools import chain

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import JaxprEqn, Literal, Var
from jaxtyping import Array

from jaxrisk.core.types import ArrayTree

HAS_PER_CALL_FUSION = jax.__version_info__ >= (0, 12)
MAX_SMALL_ARRAY_BYTES = 2**16
"""A call whose arrays are all within this size is fused however many operations it has."""
MAX_OPERATIONS_PER_CALL = 6
"""The limit for a call with a large array. XLA allows eight, but inserts copies that also count."""

_CallTree = list["JaxprEqn | _CallTree"]
"""The body of a call: consecutive equations of a jaxpr, or nested calls."""
_Environment = dict[Var, Array]
_PackedCarry = tuple[list[Array], dict[int, Array]]
"""A carry's scalars stacked by dtype, and its other leaves by leaf index."""


def fuse_larger_loops() -> None:
    """Raise the size limit on the loops that JAX 0.10 and 0.11 compile to native code on a CPU.

    Call it before JAX's first computation. It adds an option to the `XLA_FLAGS` environment
    variable, so it affects the whole process. It does nothing on JAX 0.12 and later, or if
    `XLA_FLAGS` already sets `xla_backend_extra_options`.
    """
    flags = os.environ.get("XLA_FLAGS", "")
    if not HAS_PER_CALL_FUSION and "xla_backend_extra_options" not in flags:
        option = f"xla_cpu_small_while_loop_byte_threshold={10**9}"
        os.environ["XLA_FLAGS"] = f"{flags} --xla_backend_extra_options={option}".strip()


def run_fused_loop(
    length: int,
    body: Callable[[ArrayTree, Array, ArrayTree], ArrayTree],
    constants: ArrayTree,
    initial_carry: ArrayTree,
) -> ArrayTree:
    """Apply `carry = body(constants, iteration, carry)` `length` times, and return the carry."""
    start = jnp.uint32(0)
    stop = jnp.uint32(length)
    arrays = jax.tree.leaves((constants, initial_carry))
    if not HAS_PER_CALL_FUSION or all(count_bytes(x) <= MAX_SMALL_ARRAY_BYTES for x in arrays):
        return lax.fori_loop(start, stop, functools.partial(body, constants), initial_carry)

    # XLA copies carried scalars outside any call, so the scalars of a dtype form one array.
    leaves, treedef = jax.tree.flatten(initial_carry)
    scalar_indices: dict[str, list[int]] = {}
    for index, leaf in enumerate(leaves):
        if jnp.ndim(leaf) == 0:
            scalar_indices.setdefault(str(jax.typeof(leaf).dtype), []).append(index)

    def pack_carry(carry: ArrayTree) -> _PackedCarry:
        leaves_by_index = dict(enumerate(jax.tree.leaves(carry)))
        stacks = [
            jnp.stack([leaves_by_index.pop(index) for index in indices])
            for indices in scalar_indices.values()
        ]
        return stacks, leaves_by_index

    def unpack_carry(packed: _PackedCarry) -> ArrayTree:
        stacks, leaves_by_index = packed
        scalars = dict(zip(chain(*scalar_indices.values()), chain(*stacks), strict=True))
        leaves_by_index = leaves_by_index | scalars
        return jax.tree.unflatten(treedef, [leaves_by_index[i] for i in range(len(leaves))])

    def packed_body(iteration: Array, packed: _PackedCarry) -> _PackedCarry:
        return pack_carry(body(constants, iteration, unpack_carry(packed)))

    split_body = _split_into_calls(packed_body, start, pack_carry(initial_carry))
    return unpack_carry(lax.fori_loop(start, stop, split_body, pack_carry(initial_carry)))


def count_bytes(array: Array | jax.ShapeDtypeStruct) -> int:
    """Return the size of `array` in bytes."""
    aval = jax.typeof(array)
    return aval.size * aval.dtype.itemsize


def _split_into_calls(
    function: Callable[..., ArrayTree], *example_args: ArrayTree
) -> Callable[..., ArrayTree]:
    """Rewrite `function` as a tree of calls that XLA can fuse. LLVM inlines them again."""
    traced, output_shapes = jax.make_jaxpr(function, return_shape=True)(*example_args)
    jaxpr = traced.jaxpr
    calls = _partition_equations(jaxpr.eqns)
    while len(calls) > 1:
        starts = range(0, len(calls), MAX_OPERATIONS_PER_CALL)
        calls = [[*calls[start : start + MAX_OPERATIONS_PER_CALL]] for start in starts]
    # Without the barrier, XLA would move the initialization of a constant array into the loop.
    constants = lax.optimization_barrier(traced.consts)

    def split_function(*args: ArrayTree) -> ArrayTree:
        operands = [*constants, *jax.tree.leaves(args)]
        environment = dict(zip([*jaxpr.constvars, *jaxpr.invars], operands, strict=True))
        _emit_call(calls[0], environment, _collect_variables(jaxpr.outvars))
        outputs = _read_atoms(jaxpr.outvars, environment)
        return jax.tree.unflatten(jax.tree.structure(output_shapes), outputs)

    return split_function


def _partition_equations(equations: Sequence[JaxprEqn]) -> list[_CallTree]:
    """Split `equations` into consecutive groups that are short or have only small arrays."""
    groups: list[list[JaxprEqn]] = [[]]
    for equation in equations:
        extended = [*groups[-1], equation]
        if len(extended) > MAX_OPERATIONS_PER_CALL and any(map(_has_large_array, extended)):
            groups.append([])
        groups[-1].append(equation)
    return [[*group] for group in groups]


def _emit_call(call: _CallTree, environment: _Environment, live_variables: set[Var]) -> None:
    """Evaluate `call` as a call that XLA cannot inline, and add live results to `environment`."""
    output_variables = [
        variable
        for equation in jax.tree.leaves(call)
        for variable in equation.outvars
        if variable in live_variables
    ]

    @jax.jit
    def compute_outputs() -> list[Array]:
        local_environment = dict(environment)
        _evaluate_call_body(call, local_environment, live_variables)
        return _read_atoms(output_variables, local_environment)

    outputs = set_xla_metadata(compute_outputs(), inlineable="false")
    environment.update(zip(output_variables, outputs, strict=True))


def _evaluate_call_body(
    call: _CallTree, environment: _Environment, live_variables: set[Var]
) -> None:
    """Evaluate the nodes of `call` in `environment`. `live_variables` are read after the call."""
    for index, node in enumerate(call):
        if isinstance(node, list):
            later_equations = jax.tree.leaves(call[index + 1 :])
            later_inputs = chain.from_iterable(equation.invars for equation in later_equations)
            _emit_call(node, environment, live_variables | _collect_variables(later_inputs))
        else:
            bind_params = node.primitive.get_bind_params(node.params)
            outputs = node.primitive.bind(*_read_atoms(node.invars, environment), **bind_params)
            environment.update(zip(node.outvars, jax.tree.leaves(outputs), strict=True))


def _read_atoms(atoms: Sequence[Var | Literal], environment: _Environment) -> list[Array]:
    return [atom.val if isinstance(atom, Literal) else environment[atom] for atom in atoms]


def _collect_variables(atoms: Iterable[Var | Literal]) -> set[Var]:
    return {atom for atom in atoms if not isinstance(atom, Literal)}


def _has_large_array(equation: JaxprEqn) -> bool:
    avals = [atom.aval for atom in (*equation.invars, *equation.outvars)]
    return any(
        isinstance(aval, ShapedArray) and aval.size * aval.dtype.itemsize > MAX_SMALL_ARRAY_BYTES
        for aval in avals
    )
