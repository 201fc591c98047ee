"""Trains PPO on a Gymnasium environment with one library, and prints its score and time as JSON.

Stable-Baselines3 has the tuned settings of RL Zoo, and may be in an environment without JAX. The
time includes imports and compilation. The score is from the same plain loop for both libraries.
"""

import json
import sys
import time

import gymnasium
import numpy as np

EVALUATION_EPISODES = 50
TRANSITIONS = 100_000
DISCOUNTS = {"CartPole-v1": 0.98, "Pendulum-v1": 0.9}
ZOO_SETTINGS = {
    "CartPole-v1": {
        "n_envs": 8,
        "n_steps": 32,
        "batch_size": 256,
        "gae_lambda": 0.8,
        "n_epochs": 20,
        "learning_rate": lambda remaining: 1e-3 * remaining,
        "clip_range": lambda remaining: 0.2 * remaining,
    },
    "Pendulum-v1": {
        "n_envs": 4,
        "n_steps": 1024,
        "learning_rate": 1e-3,
        "use_sde": True,
        "sde_sample_freq": 4,
    },
}


def train_stable_baselines(name, seed):
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    settings = dict(ZOO_SETTINGS[name])
    env = make_vec_env(name, settings.pop("n_envs"), seed)
    model = PPO("MlpPolicy", env, gamma=DISCOUNTS[name], seed=seed, **settings).learn(TRANSITIONS)
    return lambda observation: model.predict(observation, deterministic=True)[0]


def train_jaxrisk(name, seed):
    import jax

    import jaxrisk

    problem = jaxrisk.from_gymnasium(name, discount=DISCOUNTS[name])
    learner = jaxrisk.algorithms.ppo()
    state = jaxrisk.train(learner, problem, jax.random.key(seed), TRANSITIONS).state
    policy = jaxrisk.policy_of(learner, problem, jax.block_until_ready(state.params))
    return jax.jit(policy.act_on_features)


def main():
    library, name, seed = sys.argv[1:]
    start_time = time.perf_counter()
    act = {"jaxrisk": train_jaxrisk, "sb3": train_stable_baselines}[library](name, int(seed))
    seconds = time.perf_counter() - start_time
    env = gymnasium.make(name)
    total = 0.0
    for episode in range(EVALUATION_EPISODES):
        observation, _ = env.reset(seed=1000 + episode)
        is_done = False
        while not is_done:
            observation, reward, terminated, truncated, _ = env.step(np.asarray(act(observation)))
            total += float(reward)
            is_done = terminated or truncated
    print(json.dumps({"score": total / EVALUATION_EPISODES, "seconds": seconds}))


if __name__ == "__main__":
    main()
