"""The command-line interface.

`--help` and usage errors must be fast, so the modules that load at startup import neither JAX nor
NumPy. A command imports the rest of the library, `summaries` and `jax_config` when it runs.
"""
