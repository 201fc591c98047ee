"""The CPU back end of `scan`, compared with `lax.scan`."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax_helpers import jit_unoptimized

import jaxrisk
from jaxrisk.backends import cpu_fusion
from jaxrisk.backends.indexing import read_row, write_row
from jaxrisk.backends.scan import scan


def accumulate_row(gains, totals, inputs):
    index, update = inputs
    totals = write_row(totals, index, read_row(totals, index) + read_row(gains, index) * update)
    return totals, read_row(totals, index)


@pytest.mark.parametrize(
    ("outer_size", "inner_size", "row_count", "reverse"),
    [(2, 5, 7, False), (5, 1, 20_000, True), (1, 4, 20_000, False)],
)
def test_interleaved_scan_matches_lax_scan(outer_size, inner_size, row_count, reverse):
    rng = np.random.default_rng(0)
    gains = rng.normal(size=(inner_size, row_count))
    totals = rng.normal(size=(outer_size, inner_size, row_count))
    inputs = (rng.integers(7, size=(outer_size, 30)), rng.normal(size=(outer_size, 30)))

    def scan_with_lax(gains, totals, inputs):
        step = functools.partial(accumulate_row, gains)
        return jax.lax.scan(step, totals, inputs, reverse=reverse)

    def run_batched(function):
        batched = jax.vmap(jax.vmap(function, (0, 0, None)), (None, 0, 0))
        return jit_unoptimized(batched)(gains, totals, inputs)

    actual = run_batched(functools.partial(scan, accumulate_row, reverse=reverse, interleave=True))
    chex.assert_trees_all_close(actual, run_batched(scan_with_lax), atol=1e-5)


@pytest.mark.skipif(
    not cpu_fusion.HAS_PER_CALL_FUSION, reason="JAX before 0.12 fuses a loop's body as a whole"
)
@pytest.mark.parametrize("preset", [jaxrisk.spsa, jaxrisk.score])
def test_fused_loop_split_into_calls_matches_unsplit_loop(monkeypatch, preset):
    mdp = jaxrisk.load("garnet", states=6, actions=11).problem
    algorithm = jaxrisk.configure(preset(1), {"gradient.rollout_length": 32})
    initial_state = jit_unoptimized(jaxrisk.init)(algorithm, mdp, jax.random.key(0))

    def run_step(max_small_array_bytes):
        monkeypatch.setattr(cpu_fusion, "MAX_SMALL_ARRAY_BYTES", max_small_array_bytes)
        step = jit_unoptimized(lambda state: jaxrisk.step(algorithm, mdp, state)[0][:-1])
        call_count = step.lower(initial_state).as_text().count("inlineable")
        return call_count, step(initial_state)

    unsplit_call_count, expected = run_step(jnp.inf)
    split_call_count, actual = run_step(64)
    assert unsplit_call_count == 0
    assert split_call_count > 0
    chex.assert_trees_all_close(actual, expected, atol=1e-4)
