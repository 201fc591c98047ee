"""Rejax's PPO with the tuned settings of its repository, trained on many seeds under `vmap`.

Rejax 0.1.3 needs gymnax 0.0.9, so this file runs in an environment of its own. It prints JSON.
"""

import json
import sys

import jax
import rejax
from rejax.evaluate import evaluate

EVALUATION_EPISODES = 128
TUNED_SETTINGS = {
    "CartPole-v1": {
        "agent_kwargs": {"activation": "tanh"},
        "num_envs": 5,
        "num_steps": 100,
        "num_epochs": 5,
        "num_minibatches": 5,
        "learning_rate": 0.00075,
        "max_grad_norm": 0.5,
        "total_timesteps": 100_000,
        "gamma": 0.99,
        "ent_coef": 0.01,
    },
    "Pendulum-v1": {
        "agent_kwargs": {"activation": "swish"},
        "num_envs": 100,
        "num_steps": 100,
        "num_epochs": 10,
        "num_minibatches": 10,
        "learning_rate": 0.001,
        "max_grad_norm": 10,
        "total_timesteps": 150_000,
        "gamma": 0.995,
        "ent_coef": 0.0,
        "normalize_observations": True,
    },
}
COMMON_SETTINGS = {"gae_lambda": 0.95, "clip_eps": 0.2, "vf_coef": 0.5}


def main():
    name, seed_count = sys.argv[1], int(sys.argv[2])
    settings = TUNED_SETTINGS[name] | COMMON_SETTINGS
    # Evaluation during training is turned off, since it would count against Rejax.
    algorithm = rejax.PPO.create(
        env=name, eval_freq=settings["total_timesteps"], skip_initial_evaluation=True, **settings
    ).replace(eval_callback=lambda *arguments: ())

    def train_and_evaluate(key):
        train_key, evaluation_key = jax.random.split(key)
        state, _ = algorithm.train(train_key)
        act = algorithm.make_act(state)
        env, params = algorithm.env, algorithm.env_params
        max_steps = int(params.max_steps_in_episode)
        _, returns = evaluate(act, evaluation_key, env, params, EVALUATION_EPISODES, max_steps)
        return returns.mean()

    keys = jax.random.split(jax.random.PRNGKey(0), seed_count)
    returns = jax.jit(jax.vmap(train_and_evaluate))(keys).tolist()
    print(json.dumps({"returns": returns}))


if __name__ == "__main__":
    main()
