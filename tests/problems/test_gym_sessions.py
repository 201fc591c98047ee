"""Gymnasium environments that run on the host."""

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper

import jaxrisk
from jaxrisk.evaluation.policy_caller import build_calling_spec
from jaxrisk.policies.function import FunctionPolicy
from jaxrisk.rollout.parallel import collect_parallel_steps, start_episodes


class Counter(gymnasium.Env):
    """Counts to 3, with the count as the reward. Action 1 terminates there, and 0 is truncated."""

    observation_space = gymnasium.spaces.Box(0, 9, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert self.count < 3, "the episode has ended"
        self.count += 1
        is_last = self.count == 3
        info = {"cost_fuel": 0.5 if self.np_random.random() < 0.5 else 0}
        flags = bool(is_last and action), bool(is_last and not action)
        return np.float32([self.count]), float(self.count), *flags, info


def make_vector_env(mode, is_wrapped):
    env = SyncVectorEnv([Counter] * 3, autoreset_mode=mode)
    return VectorWrapper(env) if is_wrapped else env


def choose_last_action(state, key):
    return (state[0] == 2) & jax.random.bernoulli(key)


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_rollout_separates_truncation_from_termination_in_every_autoreset_mode(mode, is_wrapped):
    problem = jaxrisk.from_gymnasium(make_vector_env(mode, is_wrapped), discount=0.5)
    spec = build_calling_spec(problem, FunctionPolicy.from_callable(choose_last_action))

    def collect(key):
        return collect_parallel_steps(*spec, start_episodes(spec.problem, key, 4), key, 24)[1]

    steps = jax.device_get(jax.jit(collect)(jax.random.key(0)))
    real = jax.tree.map(
        lambda leaf: leaf[~steps.is_padding], steps.transitions._replace(shift_weight=None)
    )
    counts = real.state.state[:, 0] + 1
    assert len(counts) >= 72
    np.testing.assert_array_equal(real.reward, counts)
    np.testing.assert_array_equal(real.next_state.state[:, 0], counts)
    np.testing.assert_array_equal(real.ends_episode, counts == 3)
    np.testing.assert_array_equal(real.discount, np.where(real.action, 0, 0.5))
    assert set(real.costs["fuel"]) == {0, 0.5}


def test_evaluation_ends_at_truncation_and_reads_fractional_costs():
    problem = jaxrisk.from_gymnasium(Counter(), discount=0.5)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jaxrisk.envs.host.HOST_BUDGET_FRACTION", 2**-10)
        mean = jaxrisk.distribution(problem).measures()["mean"]
        fuel = jaxrisk.evaluate_costs(problem)["fuel"]["mean"]
    assert mean.value == pytest.approx(1 + 2 / 2 + 3 / 4)
    assert fuel.value == pytest.approx(0.25 * 1.75, abs=fuel.high - fuel.low)


@pytest.mark.trains
def test_ppo_balances_cartpole():
    problem = jaxrisk.load("gym/CartPole-v1", max_episode_steps=100).problem
    assert problem.horizon == 100
    learner = jaxrisk.algorithms.ppo()
    history = jaxrisk.train(learner, problem, jax.random.key(0), 40_000).history
    assert history.mean[-1] > 80  # A random policy earns 22.


def test_other_algorithms_and_unknown_arguments_are_rejected(cli):
    assert "use ppo" in cli("solve", "gym/CartPole-v1", "--algorithm", "score").err
    assert "gravty" in cli("solve", "gym/Pendulum-v1", "--set", "gravty=3").err


def test_version_option_prints_installed_version(cli):
    assert cli("--version").out.startswith("jaxrisk 0.")
