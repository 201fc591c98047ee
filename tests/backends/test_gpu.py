"""The GPU kernel, compared with the CPU back end. Without a GPU, the kernel is emulated."""

import functools
import operator

import chex
import emulator
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from example_models import make_random_mdp
from jax import lax
from jax.interpreters import mlir
from jax_helpers import jit_unoptimized, make_gpu_profile

import jaxrisk
from jaxrisk.algorithms.registry import make_algorithm
from jaxrisk.backends import dispatch
from jaxrisk.backends.gpu import kernel, primitive, verification
from jaxrisk.backends.indexing import read_row, write_row
from jaxrisk.backends.scan import scan, scatter_add
from jaxrisk.core import devices

HAS_GPU = jax.default_backend() == "gpu"


def run_on_cpu(function, *args):
    with jax.default_device(jax.devices("cpu")[0]):
        # A new lambda keeps JAX from reusing a trace for another back end.
        return jit_unoptimized(lambda *args: function(*args))(*args)


def lower_for_cuda(function, *args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


@pytest.fixture
def simulate_gpu(monkeypatch):
    """Return a function that makes the CPU appear as a GPU, with the given kernel launcher."""

    def install(launcher, compute_capability=9.0):
        profile = make_gpu_profile(compute_capability=compute_capability)
        monkeypatch.setattr(devices, "find_accelerator", lambda: profile)
        monkeypatch.setattr(kernel.mosaic, "as_gpu_kernel", launcher)
        verification.find_kernel_fault.cache_clear()
        return profile

    yield install
    verification.find_kernel_fault.cache_clear()


@pytest.fixture
def assert_gpu_matches_cpu(monkeypatch):
    """Return a function that compares both back ends, and fails if a loop is not one kernel."""

    def compare_backends(function, *args, **tolerances):
        expected = run_on_cpu(function, *args)
        with monkeypatch.context() as patch:
            patch.setattr(primitive, "scan_with_xla", None)
            if not HAS_GPU:
                lowering = mlir.lower_fun(primitive.scan_on_cuda, multiple_results=True)
                mlir.register_lowering(primitive.scan_p, lowering, "cpu")
                patch.setattr(kernel.mosaic, "as_gpu_kernel", emulator.as_gpu_kernel)
                patch.setattr(dispatch.Backends, "cpu", dispatch.Backends.accelerator)
            jit = jax.jit if HAS_GPU else jit_unoptimized
            actual = jit(lambda *args: function(*args))(*args)
        chex.assert_trees_all_close(*jax.device_get((actual, expected)), **tolerances)

    return compare_backends


def load_garnet(**settings):
    return jaxrisk.load("garnet", **settings).problem


STEP_CASES = {
    "spsa": ("spsa", lambda: load_garnet(states=40, outcomes=6)),
    "spsa with features": ("spsa", lambda: load_garnet(states=6, bits=4, ones=2)),
    "spsa with lazily computed rows": ("spsa", lambda: load_garnet(states=200, actions=10)),
    "score with lazily computed rows": ("score", lambda: load_garnet(states=60, actions=3)),
    "score with a horizon": ("score", lambda: jaxrisk.with_horizon(make_random_mdp(0), 5)),
    "score on a simulator": ("score", lambda: jaxrisk.load("portfolio").problem),
    "score-probing": ("score-probing", lambda: make_random_mdp(1)),
    "compatible-ac": ("compatible-ac", lambda: load_garnet(states=8, actions=3)),
    "rs-ac": ("rs-ac", lambda: load_garnet(states=20, average=True)),
    "cvar-ac": ("cvar-ac", lambda: make_random_mdp(2)),
}


@pytest.mark.parametrize("case", STEP_CASES)
def test_step_on_gpu_matches_cpu(case, assert_gpu_matches_cpu):
    algorithm_name, build_problem = STEP_CASES[case]
    settings = {"gradient.rollout_length": 12, "actor.optimizer": "sgd", "actor.spread": 0.5}
    if algorithm_name == "cvar-ac":
        settings |= {"threshold.rollout_length": 12, "threshold.memory": 12}

    @functools.partial(jax.vmap, in_axes=(None, None, 0))
    def run_iteration(algorithm, problem, seed):
        initial_state = jaxrisk.init(algorithm, problem, jax.random.key(seed))
        return jaxrisk.step(algorithm, problem, initial_state)[0][:-1]

    algorithm = jaxrisk.configure(make_algorithm(algorithm_name), settings)
    seeds = np.arange(11)
    assert_gpu_matches_cpu(run_iteration, algorithm, build_problem(), seeds, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("row_count", "reverse"), [(3, False), (50, True)])
def test_kernel_reads_every_version_of_an_updated_table(row_count, reverse, assert_gpu_matches_cpu):
    def step(scale, table, indices):
        updated_once = write_row(table, indices[0], read_row(table, indices[1]) * scale + 1)
        updated_twice = write_row(updated_once, indices[2], -read_row(updated_once, indices[0]))
        old_row = read_row(table, indices[0])
        new_row = lax.dynamic_index_in_dim(updated_twice, indices[3], allow_negative_indices=False)
        return updated_twice, (old_row, new_row, updated_twice.sum(0), indices > 1)

    rng = np.random.default_rng(row_count)
    indices = rng.choice([0, 1, 2, 3, 60], (5, 30, 7, 4)) - np.array([0, 0, 0, 1])
    tables = rng.integers(9, size=(row_count, 5, 6))
    scales = rng.integers(-2, 3, 30)
    single_scan = functools.partial(scan, step, reverse=reverse)
    # Both `vmap`s leave an operand unbatched, and the scans need more than one thread block.
    batched_scan = jax.vmap(jax.vmap(single_scan, (0, None, 0)), (None, 1, 0))
    assert_gpu_matches_cpu(batched_scan, scales, tables, indices, rtol=0)


@pytest.mark.parametrize("shape", [(5,), (40, 3)])
def test_scatter_add_applies_updates_in_order(shape, assert_gpu_matches_cpu):
    rng = np.random.default_rng(0)
    table = np.ones(shape, np.float32)
    indices = rng.integers(5, size=(9, 200))
    updates = rng.lognormal(0, 5, (9, 200, *shape[1:])).astype(np.float32)
    expected = np.stack([table] * 9)
    np.add.at(expected, (np.arange(9)[:, None], indices), updates)
    batched_add = jax.vmap(scatter_add, (None, 0, 0))
    np.testing.assert_array_equal(run_on_cpu(batched_add, table, indices, updates), expected)
    assert_gpu_matches_cpu(batched_add, table, indices, updates, rtol=0)


EDGE_VALUES = {
    "float32": [-np.inf, -3e9, -2.5, 0, 0.5, 1, 2.5, 3e9, 5e9, np.inf, np.nan],
    "int32": [-(2**31) + 1, -7, -1, 0, 1, 2, 7, 2**31 - 1],
    "uint32": [0, 1, 2, 7, 2**31, 2**32 - 1],
    "bool": [False, True],
}


@pytest.mark.parametrize("dtype", EDGE_VALUES)
def test_kernel_arithmetic_matches_xla_on_edge_values(dtype, assert_gpu_matches_cpu):
    binary_ops = [lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge, lax.max, lax.min]
    unary_ops = [operator.methodcaller("astype", target) for target in EDGE_VALUES]
    if dtype != "bool":
        binary_ops += [lax.add, lax.sub, lax.mul, lax.div, lambda *x: jnp.argmax(jnp.stack(x))]
        unary_ops += [lax.neg, jnp.abs, lambda x: x**3]
    if dtype == "float32":
        unary_ops += [lax.floor, lax.exp, lax.log, lax.tanh, lax.sqrt, lax.sin, lax.cos, lax.square]
    else:
        binary_ops += [lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor]
        unary_ops += [lax.bitwise_not]
    if dtype in ("int32", "uint32"):
        binary_ops += [lax.rem]

    def step(_, carry, pair):
        x, y = pair
        return carry, [op(x, y) for op in binary_ops] + [op(x) for op in unary_ops]

    values = np.array(EDGE_VALUES[dtype], dtype)
    pairs = [grid.ravel() for grid in np.meshgrid(values, values)]
    assert_gpu_matches_cpu(functools.partial(scan, step, None, None), pairs, rtol=1e-6)


def test_kernel_rearranges_and_contracts_small_arrays(assert_gpu_matches_cpu):
    def step(matrix, carry, x):
        products = jnp.einsum("bij,jkb->bki", x, matrix, precision="highest")
        padded = jnp.pad(x, [(0, 0), (1, 0), (0, 2)], constant_values=5)
        tiled = jnp.concatenate([padded, padded], 1)
        strided = lax.slice(tiled, (0, 1, 0), tiled.shape, (1, 2, 3))
        return carry, (products, strided.T, x.max((0, 2)), jnp.unstack(x, axis=1))

    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(4, 5, 2))
    inputs = rng.normal(size=(3, 2, 3, 4))
    assert_gpu_matches_cpu(functools.partial(scan, step), matrix, None, inputs, atol=1e-5)


@pytest.mark.parametrize(
    "operation",
    [jnp.sort, lambda x: x[::-1], lambda x: (x @ jnp.ones((3, 9000)))[:3]],
    ids=["sort", "reverse", "wide_matmul"],
)
def test_scan_with_unsupported_step_falls_back_to_xla(operation):
    def step(scale, carry, x):
        return operation(carry * scale + x), carry

    def vmap_twice(function):
        return jax.vmap(jax.vmap(function, (0, None, 0)), (None, 0, 1))

    rng = np.random.default_rng(0)
    args = [rng.integers(5, size=shape).astype(np.float32) for shape in (2, (4, 3), (2, 4, 5, 3))]
    batched_scan = vmap_twice(functools.partial(scan, step))
    description = primitive.describe_loops(lower_for_cuda(batched_scan, *args))
    assert description.startswith("XLA loops (the kernel does not support the step: Unsupported")
    with jax.disable_jit():
        actual = vmap_twice(functools.partial(primitive.bind_scan, step, False))(*args)
    chex.assert_trees_all_close(*jax.device_get((actual, run_on_cpu(batched_scan, *args))))


def launch_miscompiled_kernel(*args, **options):
    run_kernel = emulator.as_gpu_kernel(*args, **options)
    return lambda *operands: [result[::-1] for result in run_kernel(*operands)]


def fail_to_compile(*args, **options):
    raise RuntimeError('ptxas: "sm_130" is not defined\nA second line')


def compute_prefix_sums(values):
    return jax.vmap(lambda row: scan(lambda _, total, x: (total + x,) * 2, None, 0.0, row))(values)


@pytest.mark.parametrize(
    ("launcher", "compute_capability", "expected_reason"),
    [
        (launch_miscompiled_kernel, 9.0, "the kernel's results differ from those of lax.scan"),
        (
            fail_to_compile,
            9.0,
            'the kernel failed to compile or run: RuntimeError: ptxas: "sm_130" is not defined',
        ),
        (emulator.as_gpu_kernel, 8.0, "the kernel needs compute capability 9 or higher"),
    ],
)
def test_faulty_kernel_falls_back_and_records_reason(
    launcher, compute_capability, expected_reason, simulate_gpu
):
    simulate_gpu(launcher, compute_capability)
    program = lower_for_cuda(lambda values: compute_prefix_sums(values), np.ones((3, 4)))
    assert primitive.describe_loops(program) == f"XLA loops ({expected_reason})"


def test_correct_kernel_passes_verification(simulate_gpu):
    profile = devices.find_accelerator() or simulate_gpu(emulator.as_gpu_kernel)
    assert verification.find_kernel_fault(profile) is None


def test_describe_loops_reports_kernel():
    program = lower_for_cuda(compute_prefix_sums, np.ones((3, 4)))
    assert primitive.describe_loops(program) == "generated kernels"
