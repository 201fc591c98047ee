"""Tests of what a new process imports and configures."""

import os
import subprocess
import sys

IMPORT_SCRIPT = """
import sys, jax
settings = dict(jax.config.values)
import jaxrisk
assert not {"pandas", "xarray", "matplotlib"} & set(sys.modules)
assert all(jax.config.values[name] == value for name, value in settings.items())
jax.config.update("jax_num_cpu_devices", 3)  # Raises if a back end has started.
"""

HELP_SCRIPT = """
import sys
from jaxrisk.cli.app import app
app(["--help"], standalone_mode=False)
for command in app.registered_commands:
    app([command.name, "--help"], standalone_mode=False)
assert not {"jax", "numpy"} & set(sys.modules)
"""


def test_import_has_no_side_effects_or_slow_dependencies():
    subprocess.run([sys.executable, "-c", IMPORT_SCRIPT], check=True)


def test_help_imports_neither_jax_nor_numpy():
    subprocess.run([sys.executable, "-c", HELP_SCRIPT], check=True)


def test_compilation_cache_is_private_to_user(tmp_path):
    environment = os.environ | {
        "XDG_CACHE_HOME": str(tmp_path),
        "HOME": str(tmp_path),
        "JAX_ENABLE_COMPILATION_CACHE": "true",
    }
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    command = [sys.executable, "-m", "jaxrisk", "solve", "gamble", "--maximize", "cvar"]
    subprocess.run(command, env=environment, check=True)
    (cache_directory,) = {path.parent for path in tmp_path.rglob("*-cache")}
    assert cache_directory.stat().st_mode & 0o077 == 0
