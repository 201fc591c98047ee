"""Confidence intervals of the built-in measures of sampled returns."""

import numpy as np
import pytest
from scipy import stats

from jaxrisk.evaluation.empirical import EmpiricalReturnDistribution
from jaxrisk.measures import MEASURES, Chance, Distribution, Entropic
from jaxrisk.measures.registry import make_measure

SETTINGS = {"tail": 0.1, "aversion": 0.4, "level": 0.0}


def test_sampled_intervals_include_rounding_error_and_unobserved_tails():
    values = np.random.default_rng(0).normal(1300, 2, 100_000)
    _, low, high = EmpiricalReturnDistribution(values, 0.3).measure(Chance(1298))
    assert 0.1 < low < stats.norm.cdf(-1) < high < 0.22
    assert EmpiricalReturnDistribution(values, 1e-4).measure(Entropic(5.0)).low == -np.inf


@pytest.mark.parametrize(("z", "min_coverage", "max_coverage"), [(1.96, 0.87, 1), (0.5, 0.2, 0.55)])
def test_sampled_intervals_have_nominal_coverage(z, min_coverage, max_coverage):
    values = np.sort(1 - 5 * stats.beta.ppf((np.arange(20_000) + 0.5) / 20_000, 0.5, 3))
    population = Distribution(values, np.full(len(values), 1 / len(values)))
    expected = {name: make_measure(name, SETTINGS)(population) for name in MEASURES}
    expected["var"] = population.quantile(SETTINGS["tail"])

    samples = np.random.default_rng(0).choice(values, (150, 2000))
    results = [
        EmpiricalReturnDistribution(sample, 1e-9, z).measures(**SETTINGS) for sample in samples
    ]
    for name, value in expected.items():
        coverage = np.mean([result[name].low <= value <= result[name].high for result in results])
        assert min_coverage <= coverage <= max_coverage, (name, coverage)
