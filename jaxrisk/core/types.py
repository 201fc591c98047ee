"""Aliases for values whose structure the library does not fix."""

from typing import Any, TypeAlias

ArrayTree: TypeAlias = Any
"""A pytree of arrays."""
Params: TypeAlias = Any
"""A policy's parameters θ: any pytree of arrays."""
CriticParams: TypeAlias = Any
"""A critic's weights: any pytree of arrays."""
EnvState: TypeAlias = Any
"""A problem's state, as its `reset` and `step` return it."""
EnvNoise: TypeAlias = Any
"""Pre-sampled randomness, as a problem's `noise` returns it."""
EstimatorState: TypeAlias = Any
"""The state that a gradient estimator carries between iterations."""
Numeric: TypeAlias = Any
"""A number or an array, of NumPy or of JAX. Code that takes one preserves its precision."""
