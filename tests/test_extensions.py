"""Tests of measures, policies, optimizers and learners that are defined outside the package."""

import dataclasses
import math
from collections import namedtuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrisk
from jaxrisk.measures import CVaR, Mean, Measure, register_measure
from jaxrisk.solvers import dynamic_programming

GAMBLE = jaxrisk.load("gamble")
KEY = jax.random.key(0)
SearchState = namedtuple("SearchState", "params key")


@dataclasses.dataclass(frozen=True)
class Shortfall(Measure):
    target: float

    sign = -1

    def utility(self, value, anchor):
        return (self.target - value).clip(min=0)


@jaxrisk.pytree_dataclass
class DictPolicy:
    """A tabular softmax policy whose logits are the sum of a table and a bias per action."""

    def init(self, problem):
        table = jaxrisk.Gibbs().init(problem)
        return {"table": table, "bias": table[0]}

    def compute_probabilities(self, params, problem):
        return jaxrisk.Gibbs().compute_probabilities(params["table"] + params["bias"], problem)

    def build_sampler(self, params, problem, sample_count=math.inf):
        logits = params["table"] + params["bias"]
        return jaxrisk.Gibbs().build_sampler(logits, problem, sample_count)

    def sample_noise(self, problem, key, count):
        return jaxrisk.Gibbs().sample_noise(problem, key, count)

    def select_action(self, sampler, observation, noise):
        return jaxrisk.Gibbs().select_action(sampler, observation, noise)


@jaxrisk.pytree_dataclass
class RandomWalk(jaxrisk.Learner):
    """Ignores the objective, so that only the solver's selection can find a good policy."""

    risk: jaxrisk.Objective = jaxrisk.VarianceLimit()
    policy: DictPolicy = DictPolicy()
    step_size: float = 0.5

    supports_tail_objectives = True

    def init(self, problem, key, params=None):
        return SearchState(self.policy.init(problem), key)

    def step(self, problem, state):
        key, noise_key = jax.random.split(state.key)
        noise = optax.tree.random_like(noise_key, state.params)
        params = optax.tree.add_scale(state.params, self.step_size, noise)
        return SearchState(params, key), jaxrisk.Info(0.0, 0.0, 0.0)

    def count_transitions(self, iterations):
        return iterations


def get_gamble_probability(params):
    logits = params["table"][0] + params["bias"]
    return float(jax.nn.sigmoid(logits[1] - logits[0]))


def test_sweep_of_custom_learner_matches_train_and_extends_on_disk(tmp_path):
    settings = {"step_size": [0.1, 0.5]}
    for seed_count in (2, 3):
        results = jaxrisk.sweep(
            RandomWalk(), GAMBLE, seeds=seed_count, settings=settings, transitions=5, out=tmp_path
        )
    state, _ = jaxrisk.train(RandomWalk(), GAMBLE.problem, jax.random.key(2), 5)
    run = results.sel(step_size=0.5, seed=2)
    np.testing.assert_allclose(run["policy"][:2], state.params["bias"], rtol=1e-5)
    assert float(run["mean"]) == pytest.approx(1 + get_gamble_probability(state.params), rel=1e-5)
    policy = jaxrisk.policy_of(RandomWalk(), GAMBLE, state.params)
    assert policy.probabilities[0, 1] == pytest.approx(float(run["mean"]) - 1, rel=1e-5)


def test_solve_selects_feasible_run_of_custom_learner_for_tail_objective():
    solution = jaxrisk.solve(
        GAMBLE, min_cvar=0.5, tail=0.5, algorithm=RandomWalk(), seeds=8, transitions=8
    )
    # With the gamble's probability p, the mean is 1 + p and the CVaR is 1 − p.
    assert solution.feasible
    assert solution.measures["cvar"].value == pytest.approx(2 - solution.mean)


@pytest.mark.trains
def test_builtin_algorithm_trains_pytree_params_with_optax_optimizer():
    actor = jaxrisk.Actor(optimizer=optax.adam(0.05), reach=math.inf)
    algorithm = jaxrisk.spsa(policy=DictPolicy(), actor=actor)
    state, _ = jaxrisk.train(algorithm, GAMBLE.problem, KEY, 1_000_000)
    assert get_gamble_probability(state.params) > 0.99


def test_optax_optimizer_replaces_step_schedule():
    actor = jaxrisk.configure(jaxrisk.Actor(), {"optimizer": optax.sgd(0.25)})
    state = actor.update(actor.init({"x": jnp.zeros(2)}), {"x": jnp.array([1.0, -2.0])}, 7)
    np.testing.assert_allclose(state.params["x"], [0.25, -0.5])


def test_experiment_hash_covers_optax_learning_rate(tmp_path):
    def run_sweep(learning_rate):
        algorithm = jaxrisk.score(actor=jaxrisk.Actor(optimizer=optax.sgd(learning_rate)))
        settings = {"gradient.rollout_length": 8}
        jaxrisk.sweep(algorithm, GAMBLE, seeds=1, settings=settings, transitions=18, out=tmp_path)

    run_sweep(0.1)
    run_sweep(0.1)
    with pytest.raises(jaxrisk.InputError, match="experiment"):
        run_sweep(0.2)


def test_solve_samples_custom_measure_that_model_cannot_bound(monkeypatch):
    budget = dynamic_programming.SELECTION_BUDGET._replace(transitions=2**19)
    monkeypatch.setattr(dynamic_programming, "SELECTION_BUDGET", budget)
    # The gamble pays 2 plus Gaussian noise of standard deviation 2, so its returns are not atoms.
    problem = jaxrisk.from_outcomes(0, [0, 1], 1, 1, [1, 2], discount=1, reward_noise=[0, 2])
    objective = jaxrisk.Objective(Mean(), [jaxrisk.Constraint(Shortfall(1.0), 0.2)])
    solution = jaxrisk.solve(problem, objective=objective)
    gamble_shortfall = 2 * math.exp(-1 / 8) / math.sqrt(2 * math.pi) - math.erfc(8**-0.5) / 2
    max_mean = 1 + 0.2 / gamble_shortfall
    assert solution.feasible
    assert solution.returns.episodes > 0
    assert max_mean - 0.02 < solution.mean < max_mean


def test_learner_without_tail_support_rejects_tail_objective():
    class MomentLearner(RandomWalk):
        supports_tail_objectives = False

    learner = MomentLearner(risk=jaxrisk.Objective(CVaR()))
    with pytest.raises(jaxrisk.InputError, match="only the mean and the variance"):
        jaxrisk.init(learner, GAMBLE.problem, KEY)


def test_on_keeps_policy_that_user_passed():
    with pytest.raises(jaxrisk.InputError, match="for a simulator use NetworkPolicy"):
        jaxrisk.init(jaxrisk.spsa(policy=jaxrisk.Gibbs()), jaxrisk.load("portfolio").problem, KEY)


@pytest.mark.parametrize(
    ("register", "message"),
    [
        (lambda: register_measure("cvar"), "reserved"),
        (lambda: register_measure("My Risk"), "lower-case identifier"),
        (lambda: jaxrisk.register_algorithm("spsa", RandomWalk), "built-in"),
        (lambda: jaxrisk.register_algorithm("walk", RandomWalk()), "class or a function"),
        (lambda: jaxrisk.register_algorithm("walk", dict), "must be a Learner"),
    ],
)
def test_registries_reject_invalid_entries(register, message):
    with pytest.raises(jaxrisk.InputError, match=message):
        register()


def test_measure_rejects_field_that_collides_with_objective_setting():
    @dataclasses.dataclass(frozen=True)
    class MarginShortfall(Shortfall):
        margin: float = 0.5

    with pytest.raises(jaxrisk.InputError, match="'margin' of MarginShortfall is reserved"):
        register_measure("margin_shortfall")(MarginShortfall)
    with pytest.raises(jaxrisk.InputError, match="reserved"):
        jaxrisk.solve(GAMBLE, objective=jaxrisk.Objective(MarginShortfall(1.0)))


class PlainAttributeMeasure(Measure):
    def __init__(self, target=1.0):
        self.target = target

    def utility(self, value, anchor):
        return value.clip(max=self.target)


class ReducingMeasure(Measure):
    def utility(self, value, anchor):
        return value.mean()


class ScalarOnlyMeasure(Measure):
    def utility(self, value, anchor):
        return max(value, 0)


class UnguardedStd(Measure):
    sign = -1

    def anchor(self, returns):
        return returns.mean, returns.std

    def utility(self, value, anchor):
        mean, std = anchor
        with np.errstate(all="ignore"):
            return ((value - mean) ** 2 + std**2) / (2 * std)


@pytest.mark.parametrize(
    ("measure", "message"),
    [
        (PlainAttributeMeasure(2.0), "must hold target in dataclass fields"),
        (ReducingMeasure(), "must be elementwise"),
        (ScalarOnlyMeasure(), r"failed at .*test_extensions.py, line"),
        (UnguardedStd(), "'unguardedstd' is NaN"),
    ],
)
def test_solve_reports_faulty_measure(measure, message):
    objective = jaxrisk.Objective(Mean(), [jaxrisk.Constraint(measure, 0.6)])
    with pytest.raises(jaxrisk.InputError, match=message):
        jaxrisk.solve(GAMBLE, objective=objective)


def test_solve_ignores_registered_measure_that_objective_does_not_use():
    register_measure("faulty")(type("Faulty", (ScalarOnlyMeasure,), {}))
    solution = jaxrisk.solve(GAMBLE, min_cvar=0.5, tail=0.5)
    assert solution.exact
    assert "faulty" not in solution.measures


def test_sweep_rejects_step_size_that_optax_optimizer_ignores():
    algorithm = jaxrisk.score(actor=jaxrisk.Actor(optimizer=optax.adam(0.01)))
    with pytest.raises(jaxrisk.InputError, match=r"unknown setting 'actor\.step\.scale'"):
        jaxrisk.sweep(algorithm, GAMBLE, seeds=1, settings={"actor.step.scale": [0.1, 1]})


def test_train_reports_learner_whose_step_omits_info():
    class SilentLearner(RandomWalk):
        def step(self, problem, state):
            return state

    with pytest.raises(jaxrisk.InputError, match="decorate SilentLearner"):
        jaxrisk.train(SilentLearner(), GAMBLE.problem, KEY, 1)
    with pytest.raises(jaxrisk.InputError, match=r"step must return \(state"):
        jaxrisk.train(jaxrisk.pytree_dataclass(SilentLearner)(), GAMBLE.problem, KEY, 1)
