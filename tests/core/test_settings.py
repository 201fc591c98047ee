"""Tests of the validation of an algorithm's settings and components."""

import jax
import numpy as np
import pytest
from example_models import make_random_mdp

import jaxrisk

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"actor.step.exponent": 0.6}, r"actor.step.exponent \(0.6\) is below critic.step"),
        ({"multiplier.step.exponent": 0.7}, "multiplier.step must shrink faster than actor.step"),
        ({"actor.step.exponent": 0.7}, "actor.step has the exponent of critic.step"),
        ({"actor.step.scale": 0, "multiplier.step.exponent": 0.1}, "than critic.step"),
        ({"actor.lower": 10}, "must be below actor.upper"),
        ({"critic.step.scale": 2}, "critic.step.scale must be at most 1"),
        ({"gradient.size": 0}, "gradient.size should be greater than 0"),
        ({"multiplier.maximum": float("nan")}, "multiplier.maximum"),
        ({"gradient.directions": 1.5}, "gradient.directions should be a valid integer"),
        ({"gradient.two_sided": "yes"}, "gradient.two_sided should be a valid boolean"),
        ({"actor.optimizer": "adamw"}, "'novograd' or 'sgd'"),
        ({"actor.step.scal": 1}, "did you mean 'actor.step.scale'"),
        ({"rollout_length": 1}, "did you mean 'gradient.rollout_length'"),
    ],
)
def test_invalid_setting_raises_error_with_its_name(changes, message):
    with pytest.raises(jaxrisk.InputError, match=message):
        jaxrisk.configure(jaxrisk.spsa(), changes).validate()


def test_validate_accepts_ordered_constant_step_sizes():
    scales = {"critic": 0.1, "actor": 0.01, "multiplier": 0.001}
    changes = {f"{component}.step.scale": scale for component, scale in scales.items()}
    changes |= {f"{component}.step.exponent": 0 for component in scales}
    assert jaxrisk.configure(jaxrisk.spsa(), changes).validate().actor.step(1000) == 0.01


def test_validate_requires_hessian_timescale_faster_than_actor():
    changes = {"gradient.hessian_step.exponent": 1}
    algorithm = jaxrisk.configure(jaxrisk.algorithms.sf_newton(), changes)
    with pytest.raises(jaxrisk.InputError, match=r"faster than gradient\.hessian_step"):
        algorithm.validate()


def test_init_rejects_wrong_critic_type():
    with pytest.raises(jaxrisk.InputError, match="VarianceCritic; got AverageCritic"):
        jaxrisk.init(jaxrisk.score(critic=jaxrisk.AverageCritic()), make_random_mdp(0), KEY)


def test_train_rejects_wrong_feature_shape():
    # A horizon of 2 doubles the 4 states, since the observation includes the time step.
    problem = jaxrisk.with_horizon(make_random_mdp(0), 2)
    for component in (
        {"policy": jaxrisk.Gibbs(np.ones((4, 3, 2)))},
        {"critic": jaxrisk.VarianceCritic(np.eye(4))},
    ):
        with pytest.raises(jaxrisk.InputError, match=r"features need the shape \(8, "):
            jaxrisk.train(jaxrisk.spsa(**component), problem, KEY)
