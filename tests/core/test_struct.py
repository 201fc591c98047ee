"""Tests of the pytree registration of components."""

import itertools

import jax

import jaxrisk
from jaxrisk.estimators.mvpi import MVPIEstimator
from jaxrisk.measures import CVaR, Entropic, EVaR, Mean, Variance


def test_components_with_similar_fields_have_different_structures():
    components = [jaxrisk.ScoreFunctionEstimator(), MVPIEstimator()]
    components += [
        jaxrisk.Objective(measure)
        for measure in (Mean(), Variance(), CVaR(0.1), EVaR(0.1), Entropic(0.1))
    ]
    for left, right in itertools.combinations(map(jax.tree.structure, components), 2):
        assert left != right
