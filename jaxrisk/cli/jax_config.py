"""The process-wide JAX settings that the command line applies and the library leaves alone."""

import contextlib
import warnings

import jax
import platformdirs

from jaxrisk.backends.cpu_fusion import fuse_larger_loops

MAX_CACHE_BYTES = 2**29


def configure_jax() -> None:
    """Enable the fusion of larger CPU loops and the persistent compilation cache."""
    fuse_larger_loops()
    _enable_compilation_cache()


def _enable_compilation_cache() -> None:
    """Cache compiled programs on disk, by default in the user's cache directory."""
    # A full cache, or an entry truncated by a killed process, costs only a recompilation.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] is None and settings["jax_enable_compilation_cache"]:
        with contextlib.suppress(OSError):
            cache_directory = platformdirs.user_cache_path("jaxrisk")
            # The cache holds executable code, so other users must have no access to it.
            cache_directory.mkdir(0o700, parents=True, exist_ok=True)
            jax.config.update("jax_compilation_cache_dir", str(cache_directory))
            jax.config.update("jax_compilation_cache_max_size", MAX_CACHE_BYTES)
