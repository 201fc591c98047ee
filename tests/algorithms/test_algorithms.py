"""Contract tests that every registered algorithm must pass."""

import dataclasses
import functools
import re

import chex
import jax
import numpy as np
import optax
import pytest
from assertions import assert_lowers_for_cuda
from example_models import make_random_mdp
from jax_helpers import jit_unoptimized

import jaxrisk
from jaxrisk.algorithms.learner import flatten_params
from jaxrisk.algorithms.registry import ALGORITHMS, make_algorithm
from jaxrisk.core.settings import list_settings

KEY = jax.random.key(0)
ITERATION_COUNT = 8
SMALL_SETTINGS = {
    "gradient.rollout_length": 12,
    "planned_iterations": ITERATION_COUNT,
    "validation.enabled": True,
    "gradient.directions": 1,
    "threshold.rollout_length": 12,
    "threshold.memory": 12,
    "threshold.levels": 3,
    "threshold.warm_up": 12.0,
    "risk.tail": 0.2,
    "risk.max_variance": 10.0,
    "actor.step.scale": 0.5,
    "actor.spread": 0.1,
    "actor.initial": 0.1,
    "actor.reach": 0.7,
    "actor.memory": 0.9,
    "actor.reach_growth": 0.03,
    "actor.decay": 0.2,
    "actor.time_scale": 2.0,
    "multiplier.smoothing": 0.5,
    "multiplier.initial": 0.1,
    "multiplier.maximum": 2.5,
    "multiplier.warm_up": 3.0,
    "multiplier.step.delay": 2.0,
    "multiplier.penalty": 0.1,
    "multiplier.band": 2.0,
}
"""Short rollouts, and bounds that are active, so that changing any of them changes the result."""
SMALL_BATCHED_SETTINGS = {
    "env_count": 4,
    "rollout_length": 3,
    "memory": 12,
    "epochs": 2,
    "minibatches": 2,
    "group_size": 1,
    "decay": 0.8,
    "learning_rate": 0.5,
    "noise": 0.5,
    "final_noise": 0.2,
    "margin": 0.5,
    "policy.network.layers": 1,
    "policy.network.units": 3,
    "critic.network.layers": 1,
    "critic.network.units": 3,
}
UNSUPPORTED_BATCHED_SETTINGS = ("multiplier.warm_up", "multiplier.smoothing")
TABLE_SETTINGS = ("gradient.local", "gradient.exploration")
"""Settings that have no effect with features."""
BATCHED_ALTERNATIVES = {"optimizer": optax.sgd(0.1), "segment_length": 2}
ALTERNATIVE_VALUES = {
    "gaussian": "hadamard",
    "rademacher": "gaussian",
    "adam": "sgd",
    "novograd": "sgd",
    None: 0.5,
}


def make_small_algorithm(name):
    """Return the algorithm `name` with those of `SMALL_SETTINGS` that it has."""
    algorithm = make_algorithm(name)
    settings = SMALL_SETTINGS
    if not isinstance(algorithm, jaxrisk.Algorithm):
        algorithm = algorithm.on(make_supported_problem(algorithm))
        settings = settings | SMALL_BATCHED_SETTINGS | dict.fromkeys(UNSUPPORTED_BATCHED_SETTINGS)
    setting_names = {setting.name for setting in list_settings(algorithm)}
    changes = {key: value for key, value in settings.items() if key in setting_names}
    return jaxrisk.configure(algorithm, changes)


def step_bet(bonus, wealth, stake, key):
    gain = 1.5 * stake * (1 + jax.random.normal(key))
    return wealth + gain, bonus + gain, False


@functools.cache
def make_simulator(is_continuous):
    actions = jaxrisk.Box(0.0, 2.0) if is_continuous else 3
    step = jax.tree_util.Partial(step_bet, 0.0)
    return jaxrisk.simulator(lambda key: 0.0, step, actions=actions, horizon=3, standardize=False)


def raise_rewards(problem):
    if isinstance(problem, jaxrisk.TabularMDP):
        return dataclasses.replace(problem, reward=problem.reward + 1)
    step = jax.tree.map(lambda bonus: bonus + 1, problem.dynamics.step)
    return dataclasses.replace(problem, dynamics=problem.dynamics._replace(step=step))


def make_supported_problem(algorithm):
    if not isinstance(algorithm, jaxrisk.Algorithm):
        return make_simulator(isinstance(algorithm, jaxrisk.Pathwise))
    if algorithm.average:
        return jaxrisk.load("garnet", states=4, actions=3, average=True).problem
    return make_random_mdp(0)


def stack_algorithms(algorithms):
    return jax.tree.map(lambda *leaves: np.array(leaves), *algorithms)


def choose_alternative(value):
    """Return a valid value of a static or optional setting that differs from `value`."""
    if value in ALTERNATIVE_VALUES:
        return ALTERNATIVE_VALUES[value]
    return not value if isinstance(value, bool) else value + 1


def trace_first_iteration(algorithm, problem):
    """Return the jaxpr of `init` and one `step` as text, without memory addresses."""

    def run_first_iteration(key):
        return jaxrisk.step(algorithm, problem, jaxrisk.init(algorithm, problem, key))

    return re.sub(r"0x\w+", "", str(jax.make_jaxpr(run_first_iteration)(KEY)))


@pytest.mark.parametrize("name", ALGORITHMS)
def test_algorithm_satisfies_contract(name):
    base = make_small_algorithm(name)
    problem = make_supported_problem(base)
    # test_validation.py covers the settings that act only late in a run.
    untested_prefixes = ("validation.",)
    if getattr(getattr(base, "gradient", None), "local", False):
        untested_prefixes += ("gradient.branch_step.",)  # The Newton methods use it.
    numeric_settings = [
        setting
        for setting in list_settings(base)
        if not setting.static
        and setting.value is not None
        and not setting.name.startswith(untested_prefixes)
    ]
    variants = [base]
    for setting in numeric_settings:
        variants.append(jaxrisk.configure(base, {setting.name: setting.value / 50}))

    @jit_unoptimized
    @functools.partial(jax.vmap, in_axes=(0, None))
    @chex.assert_max_traces(1)
    def compute_last_two_states(algorithm, problem):
        def run_iteration(states, _):
            _, state = states
            next_state, _ = jaxrisk.step(algorithm, problem, state)
            return (state, next_state), None

        state = jaxrisk.init(algorithm, problem, KEY)
        return jax.lax.scan(run_iteration, (state, state), length=ITERATION_COUNT)[0]

    # Every numeric setting can be vectorized, and affects the learned parameters.
    chex.clear_trace_counter()
    previous_states, final_states = compute_last_two_states(stack_algorithms(variants), problem)
    base_params, *variant_params = flatten_params(final_states.params)
    ineffective_settings = [
        setting.name
        for setting, params in zip(numeric_settings, variant_params, strict=True)
        if (params == base_params).all()
    ]
    assert not ineffective_settings
    assert not final_states.diverged.any()

    # Other settings and other rewards do not cause a second trace.
    shifted_problem = raise_rewards(problem)
    _, shifted_states = compute_last_two_states(stack_algorithms(variants[::-1]), shifted_problem)
    assert shifted_states.moments.mean[-1] > final_states.moments.mean[0]

    # The last iteration under `jit` and `vmap` matches eager execution of a single run.
    for index in (0, len(variants) - 1):
        previous, final = jax.tree.map(
            lambda leaf, index=index: leaf[index], (previous_states, final_states)
        )
        with jax.disable_jit():
            eager, _ = jaxrisk.step(variants[index], problem, previous)
        chex.assert_trees_all_close(
            eager._replace(key=None), final._replace(key=None), rtol=1e-3, atol=1e-3
        )

    assert_lowers_for_cuda(compute_last_two_states, stack_algorithms(variants), problem)


def test_static_settings_change_traced_program():
    tested_settings = set()
    load_garnet = functools.cache(functools.partial(jaxrisk.load, "garnet"))
    for name in ALGORITHMS:
        base = make_small_algorithm(name)
        base_traces = {}
        for setting in list_settings(base):
            # An optional constraint also needs its measure's settings, so tests/solvers covers it.
            is_optional = setting.value is None and not setting.name.startswith("risk.")
            component = functools.reduce(getattr, setting.name.split(".")[:-1], base)
            identifier = type(component), setting.name
            if not (setting.static or is_optional) or identifier in tested_settings:
                continue
            tested_settings.add(identifier)
            # Linear features cannot encode the levels of a quantile tracker.
            bit_count = 0 if setting.name in TABLE_SETTINGS or base.risk.augments_state else 4
            problem = load_garnet(states=4, average=base.average, bits=bit_count).problem
            alternative = choose_alternative(setting.value)
            if not isinstance(base, jaxrisk.Algorithm):
                if setting.name in UNSUPPORTED_BATCHED_SETTINGS:
                    continue
                problem = make_supported_problem(base)
                alternative = BATCHED_ALTERNATIVES.get(setting.name, alternative)
            variant = jaxrisk.configure(base, {setting.name: alternative})
            if bit_count not in base_traces:
                base_traces[bit_count] = trace_first_iteration(base, problem)
            assert trace_first_iteration(variant, problem) != base_traces[bit_count], setting.name
