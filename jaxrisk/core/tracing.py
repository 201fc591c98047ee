"""Identifies a traced program by its operations and constants, and detects hidden state."""

import gc
import hashlib
import pickle
import random
import re
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr
from jaxtyping import Array

from jaxrisk.core.errors import InputError, wrap_user_errors

HOST_GENERATOR_TYPES = (np.random.Generator, np.random.RandomState, random.Random)

_trace_cache_key = jax.make_user_context(None)
"""A context manager that sets part of JAX's cache key. A new value retraces jitted functions."""


def trace_uncached(name: str, function: Callable[[Array], object]) -> ClosedJaxpr:
    """Trace a function of a PRNG key that calls the user's code `name`, bypassing JAX's cache."""
    with _trace_cache_key(object()), wrap_user_errors(name):
        return jax.make_jaxpr(function)(jax.eval_shape(jax.random.key, 0))


def check_repeatable(name: str, function: Callable[[Array], object]) -> None:
    """Raise `InputError` if `trace_uncached` gives two different programs for `function`."""
    initial_hash = hash_jaxpr(trace_uncached(name, function))
    # A host random number that only selects a Python branch can give the same trace twice. Drawing
    # it still changes the state of its generator, so the states of all generators are compared too.
    generators = [value for value in gc.get_objects() if type(value) in HOST_GENERATOR_TYPES]
    generator_states = pickle.dumps(generators)
    repeated_hash = hash_jaxpr(trace_uncached(name, function))
    if repeated_hash != initial_hash or pickle.dumps(generators) != generator_states:
        raise InputError(
            f"two traces of {name} differ, so it uses NumPy's or Python's random numbers, a clock "
            "or other mutable state, which JAX would freeze into constants; draw all randomness "
            "from the key with jax.random"
        )


def hash_jaxpr(jaxpr: ClosedJaxpr) -> str:
    """Return a digest of a closed jaxpr, including the constants of the jaxprs nested in it."""
    # Remove the addresses and source lines of functions, which do not affect the computation.
    digest = hashlib.sha256(re.sub(r" at \S+", "", str(jaxpr)).encode())
    for constant in _iterate_constants(jaxpr):
        is_key = jax.dtypes.issubdtype(jax.typeof(constant).dtype, jax.dtypes.prng_key)
        digest.update(np.asarray(jax.random.key_data(constant) if is_key else constant).tobytes())
    return digest.hexdigest()


def _iterate_constants(jaxpr: ClosedJaxpr | Jaxpr) -> Iterator[Array]:
    """Yield the closed-over constants and the literals of `jaxpr` and of its nested jaxprs."""
    yield from getattr(jaxpr, "consts", ())
    atoms = list(getattr(jaxpr, "jaxpr", jaxpr).outvars)
    for equation in jaxpr.eqns:
        atoms += equation.invars
        for parameter in jax.tree.leaves(list(equation.params.values())):
            if hasattr(parameter, "eqns"):
                yield from _iterate_constants(parameter)
    yield from (atom.val for atom in atoms if hasattr(atom, "val"))
