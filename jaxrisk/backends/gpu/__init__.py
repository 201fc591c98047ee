"""The GPU back end of `scan`, which compiles a step's jaxpr to a kernel with one thread per run.

From the bottom up: `scalars` emits MLIR for elementwise primitives, `memory` for loads and stores,
and `arrays` for a whole jaxpr. `kernel` builds the loop that a `spec.ScanSpec` describes,
`verification` compares it with `reference` on the device, and `primitive` connects it to JAX.
"""
