"""Tests of `map_runs`."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxrisk

PROGRAM = """
import jax, jaxrisk, numpy as np
jax.config.update("jax_num_cpu_devices", 3)
def run(inputs):
    return inputs["scale"] * jax.random.normal(inputs["key"]), jax.lax.axis_index("runs")
inputs = {"key": jax.random.split(jax.random.key(0), 14), "scale": np.arange(14.0)}
values, device_indices = jax.jit(lambda inputs: jaxrisk.map_runs(run, inputs))(inputs)
expected = inputs["scale"] * jax.vmap(jax.random.normal)(inputs["key"])
np.testing.assert_allclose(values, expected, rtol=1e-6)
print(len(np.unique(device_indices)))
"""


def test_map_runs_spreads_uneven_batch_over_devices():
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment).strip() == b"3"


@pytest.mark.parametrize("vmap_size", [None, 1, 3])
def test_map_runs_is_differentiable_in_closed_over_value(vmap_size):
    def compute_total(scale):
        return jaxrisk.map_runs(lambda x: (scale * x) ** 2, np.arange(7.0), vmap_size).sum()

    assert jax.jit(jax.grad(compute_total))(2.0) == pytest.approx(4 * 91)


@pytest.mark.parametrize("inputs", [1.0, (np.ones(2), np.ones(3)), np.ones(0), {}])
def test_map_runs_rejects_inputs_without_common_axis(inputs):
    with pytest.raises(jaxrisk.InputError, match="must share a nonempty leading axis"):
        jaxrisk.map_runs(lambda x: x, inputs)
