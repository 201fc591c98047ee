import chex
import jax
import numpy as np
import pytest

import jaxrisk

GAMBLE = jaxrisk.load("gamble").problem
LEARNER = jaxrisk.spsa(max_variance=2)


def test_train_reports_its_history_and_gives_unchanged_result():
    reports = []
    result = jaxrisk.train(LEARNER, GAMBLE, jax.random.key(0), 200_000, callback=reports.append)
    expected = jaxrisk.train(LEARNER, GAMBLE, jax.random.key(0), 200_000)
    chex.assert_trees_all_close(result.state.params, expected.state.params, atol=1e-5)
    rows = [report["iteration"] - 1 for report in reports]  # The run has under 64 iterations.
    assert len(rows) == 16
    for name, history in expected.history._asdict().items():
        np.testing.assert_allclose(
            [report[name] for report in reports], np.take(history, rows), atol=1e-5
        )
    assert 190_000 < reports[-1]["transitions"] <= 200_000


def test_exception_from_callback_ends_training():
    def stop(metrics):
        raise KeyError(metrics["iteration"])

    with pytest.raises(KeyError):
        jaxrisk.train(LEARNER, GAMBLE, jax.random.key(0), 200_000, callback=stop)
    with pytest.raises(jaxrisk.InputError, match="under jit"):
        jax.jit(lambda key: jaxrisk.train(LEARNER, GAMBLE, key, callback=stop))(jax.random.key(0))


def test_sweep_reports_medians_over_runs():
    reports = []
    results = jaxrisk.sweep(LEARNER, GAMBLE, seeds=3, transitions=200_000, callback=reports.append)
    assert reports[-1]["runs"] == 3
    assert reports[-1]["mean"] == pytest.approx(np.median(results.history_mean[:, -1]))


def test_solve_reports_growing_totals():
    reports = []
    jaxrisk.solve(GAMBLE, max_variance=2, seeds=8, callback=reports.append)
    assert len(reports) > 3
    assert (np.diff([report["seconds"] for report in reports]) > 0).all()
    assert reports[-1]["variance"] == pytest.approx(2, rel=0.05)
