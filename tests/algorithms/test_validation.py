"""Tests of the schedule, the selection rule and the margin of `Validation`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from assertions import assert_mean_close

import jaxrisk
from jaxrisk import Moments
from jaxrisk.algorithms.validation import MIN_MARGIN, Candidate

VALIDATION = jaxrisk.Validation(enabled=True)
OBJECTIVE = jaxrisk.VarianceLimit(1.0)
ITERATION_COUNT = 1000
CYCLE_LENGTH = 100


def list_phases(iteration_count, objective=OBJECTIVE, validation=VALIDATION):
    iterations = jnp.arange(iteration_count)
    return jax.vmap(lambda index: validation.get_phase(objective, index, iteration_count))(
        iterations
    )


@jax.jit
def run_validation(validation, compute_estimate, key):
    """Return the final state. A candidate's parameter is the index of its cycle."""

    def run_iteration(state, iteration):
        cycle = iteration // CYCLE_LENGTH
        noise = jax.random.normal(jax.random.fold_in(key, iteration))
        estimate = compute_estimate(cycle, state.margin, noise)
        phase = validation.get_phase(OBJECTIVE, iteration, ITERATION_COUNT)
        candidate = Candidate(cycle, None, estimate)
        return validation.update(OBJECTIVE, state, phase, candidate, estimate, 0.0), None

    initial_candidate = Candidate(jnp.int32(0), None, Moments(jnp.zeros(()), jnp.zeros(())))
    initial_state = validation.init(OBJECTIVE, initial_candidate)
    return jax.lax.scan(run_iteration, initial_state, jnp.arange(ITERATION_COUNT))[0]


def read_table(means, variances, cycle, margin, noise):
    """Return the cycle's moments, with noise that gives a test the standard error 0.01."""
    return Moments(means[cycle], variances[cycle] + 0.01 * 40**0.5 * noise)


def follow_margin(bias, cycle, margin, noise):
    """Return the estimate of a policy that converges to `bias` outside its tightened bound."""
    return Moments(-margin, 1 + bias - margin + 0.01 * 40**0.5 * noise)


def run_with_table(means, variances, validation=VALIDATION):
    """Run the six tests on candidates with these moments."""
    columns = [np.pad(np.array(column, np.float32), (4, 0)) for column in (means, variances)]
    return run_validation(
        validation, jax.tree_util.Partial(read_table, *columns), jax.random.key(0)
    )


@pytest.mark.parametrize("iteration_count", [100, 199, 1000, 1563])
def test_phases_end_with_run_and_weigh_batches_equally(iteration_count):
    phases = list_phases(iteration_count)
    test_count = phases.ends_test.sum()
    assert phases.ends_test[-1]
    assert phases.starts_test.sum() == test_count >= 6
    assert not phases.is_test[: int(0.4 * iteration_count)].any()
    assert phases.is_test.mean() < 0.31
    np.testing.assert_allclose(phases.batch_weights.sum(axis=0), test_count, rtol=1e-5)


def test_phases_have_no_test_without_constraint_or_before_start():
    assert not list_phases(200, objective=jaxrisk.VarianceLimit()).is_test.any()
    late_validation = dataclasses.replace(VALIDATION, start=0.9)
    assert list_phases(200, validation=late_validation).ends_test.sum() == 1


@pytest.mark.parametrize(
    ("means", "variances", "expected_index"),
    [
        ([1, 5, 3, 2, 9, 1], [0.5, 0.9, 0.9, 0.8, 1.2, 0.9], 1),
        # The highest mean is feasible, but by much less than the sampling error.
        ([1, 1, 3, 2, 9, 1], [0.5, 0.9, 0.9, 0.8, 0.999, 0.9], 2),
        ([9, 8, 7, 6, 5, 4], [1.5, 1.4, 1.1, 1.3, 1.6, 1.3], 2),
    ],
)
def test_validation_selects_best_passing_candidate(means, variances, expected_index):
    state = run_with_table(means, variances, dataclasses.replace(VALIDATION, confidence=3.0))
    assert state.best.params == 4 + expected_index
    assert state.best.statistics.variance == pytest.approx(variances[expected_index], abs=0.045)


@pytest.mark.parametrize(("bias", "slack"), [(0.1, 2.0), (0.0, 5.0)])
def test_margin_covers_training_bias_and_sampling_error(bias, slack):
    validation = dataclasses.replace(VALIDATION, slack=slack)
    compute_estimate = jax.tree_util.Partial(follow_margin, bias)
    keys = jax.random.split(jax.random.key(0), 256)
    states = jax.vmap(run_validation, (None, None, 0))(validation, compute_estimate, keys)
    assert_mean_close(states.error**2, 0.01**2)
    # The square root of an unbiased variance with 3 degrees of freedom is at most 8% too low.
    assert_mean_close(states.margin, bias + MIN_MARGIN + slack * 0.01, bias=0.08 * slack * 0.01)
    is_feasible = bias + states.best.statistics.mean <= 0
    assert is_feasible.mean() > 0.95


def test_validation_detects_stall_only_if_infeasible_with_large_multiplier():
    infeasible = run_with_table([0] * 6, [1.5] * 6)
    feasible = run_with_table([0] * 6, [0.5] * 6)
    assert infeasible.margin == pytest.approx(VALIDATION.max_margin)
    assert VALIDATION.is_stalled(OBJECTIVE, infeasible, 2 * VALIDATION.stall)
    assert not VALIDATION.is_stalled(OBJECTIVE, infeasible, VALIDATION.stall / 2)
    assert not VALIDATION.is_stalled(OBJECTIVE, feasible, 2 * VALIDATION.stall)
