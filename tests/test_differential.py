"""A quick sample of scripts/differential.py, and a check that its comparison can fail."""

import pytest
from differential import DEFAULT_WORK_INTERVAL, Case

from jaxrisk.evaluation import components

SEEDS = range(1, 41)
RISK_OBJECTIVE_SEEDS = (10, 30, 40)


def test_differential_cases_agree_with_the_oracle():
    fast_seeds = [seed for seed in SEEDS if seed % DEFAULT_WORK_INTERVAL]
    cases = [Case(seed).run(seed in RISK_OBJECTIVE_SEEDS) for seed in fast_seeds]
    assert [(case.seed, case.false_claims) for case in cases if case.false_claims] == []
    assert [case.seed for case in cases if case.error_count] == []
    assert sum(case.counts["statistics"] for case in cases) > 300


@pytest.mark.parametrize("factor", [0.999, 1.001])
def test_differential_comparison_detects_an_incorrect_shortfall(monkeypatch, factor):
    original = components.compute_shortfall
    monkeypatch.setattr(components, "compute_shortfall", lambda *args: factor * original(*args))
    assert any(Case(seed).run(solve_risk_objective=False).false_claims for seed in SEEDS)
