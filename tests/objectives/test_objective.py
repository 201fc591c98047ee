import math

import jax
import numpy as np
import pytest

import jaxrisk
from jaxrisk import Constraint, Moments, Objective
from jaxrisk.core.settings import validate_settings
from jaxrisk.measures import CVaR, Distribution, EVaR, Mean, Variance
from jaxrisk.objectives.moment_measures import Sharpe

RETURNS = Distribution(np.array([0.0, 1.0, 4.0]), np.array([0.25, 0.5, 0.25]))


@pytest.mark.parametrize(
    ("objective", "expected"),
    [
        (Objective(Mean()), jaxrisk.VarianceLimit()),
        (Objective(Mean(), [Constraint(Variance(), 2)]), jaxrisk.VarianceLimit(2)),
        (Objective(Variance(), [Constraint(Mean(), 1)]), jaxrisk.LeastVariance(1)),
    ],
)
def test_objective_of_moments_uses_chain_rule(objective, expected):
    assert objective == expected
    assert not objective.augments_state


def test_objective_with_two_moment_constraints_augments_state():
    objective = Objective(Mean(), [Constraint(Variance(), 2), Constraint(Mean(), 1)])
    assert objective.augments_state
    assert objective.multiplier_unit.shape == (2,)


def test_objective_with_subclass_of_mean_uses_its_utility():
    class CappedMean(Mean):
        def utility(self, value, anchor):
            return value.clip(max=1)

    objective = Objective(CappedMean())
    assert objective.augments_state
    assert objective.compute_value(objective.summarize(RETURNS)) == 0.75


def test_objective_evaluates_each_constraint_with_its_own_settings():
    objective = Objective(CVaR(0.75), [Constraint(CVaR(0.5), 0.5), Constraint(CVaR(0.25), 0.1)])
    objective = validate_settings(objective)
    statistics = objective.summarize(RETURNS)
    assert objective.report(statistics) == pytest.approx(
        {"cvar": 2 / 3, "cvar_2": 0.5, "cvar_3": 0}
    )
    assert not objective.is_feasible(statistics)
    assert jaxrisk.configure(objective, {"min_cvar_2": 0}).is_feasible(statistics)
    changed = jaxrisk.configure(objective, {"cvar_2_tail": 1})
    assert [measure.tail for measure in changed.measures] == [0.75, 1, 0.25]


def test_tail_goal_shares_settings_regardless_of_their_order():
    settings = {"min_evar": 0.0, "tail": 0.3, "min_cvar": 1.0}
    expected = (Constraint(CVaR(0.3), 1.0), Constraint(EVaR(0.3), 0.0))
    for items in (settings.items(), reversed(settings.items())):
        objective = jaxrisk.configure(jaxrisk.TailGoal("mean"), dict(items))
        assert objective.constraints == expected
        assert (objective.tail, objective.min_cvar, objective.max_chance) == (0.3, 1.0, None)


@pytest.mark.parametrize(
    ("objective", "excess", "unit"),
    [
        (jaxrisk.VarianceLimit(4.0), 0.25, 1 / 2),
        (jaxrisk.SharpeRatio(4.0), 0.25, 1 / 4),
        (jaxrisk.LeastVariance(3.0, scale=2.0), 1.0, 2.0),
        (jaxrisk.VarianceLimit(), -1.0, 0.0),
        (jaxrisk.LeastVariance(), -1.0, 0.0),
    ],
)
def test_excess_and_multiplier_unit_match_hand_computed_values(objective, excess, unit):
    assert objective.compute_excess(Moments(1.0, 5.0)) == pytest.approx(excess)
    assert objective.multiplier_unit == pytest.approx(unit)


def test_excess_has_finite_gradient_without_constraint():
    compute_gradient = jax.grad(Objective.compute_excess, argnums=(0, 1))
    gradients = compute_gradient(jaxrisk.VarianceLimit(math.inf), Moments(1.0, 5.0))
    assert jax.tree.leaves(gradients) == [0, 0, 0]


def test_is_feasible_requires_both_interval_ends():
    low = Moments(np.zeros(3), np.array([1.0, 1.0, np.nan]))
    high = Moments(np.zeros(3), np.array([2.0, 2.001, 1.0]))
    assert jaxrisk.VarianceLimit(2.0).is_feasible(low, high).tolist() == [True, False, False]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([CVaR], "measure must be an instance"),
        ([Mean(), Constraint(Variance(), 1)], "sequence of Constraint"),
        ([Mean(), [Constraint(Sharpe(0.0), 1)]], "sequence of Constraint"),
        ([Sharpe(0.0), [Constraint(CVaR(), 1)]], "accepts one constraint"),
    ],
)
def test_objective_rejects_invalid_arguments(arguments, message):
    with pytest.raises(jaxrisk.InputError, match=message):
        Objective(*arguments)
