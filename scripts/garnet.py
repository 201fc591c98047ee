"""Reproduces table 2 of Bhatnagar, Sutton, Ghavamzadeh and Lee (2009).

Plain and natural actor-critic maximize the average reward (the gain) of random MDPs with binary
features. Each result is the exact gain of the final policy, averaged over the instances.
"""

import argparse
import time
from typing import NamedTuple

import numpy as np
from processes import print_header, print_row

import jaxrisk
from jaxrisk import Actor, AverageCritic, CompatibleCritic, Multiplier, Schedule
from jaxrisk.estimators.actor_critic import AverageRewardEstimator


class ProblemSize(NamedTuple):
    """The Garnet settings, the number of random instances, and the transitions per instance."""

    settings: dict
    instance_count: int
    transitions: int


class StepSizes(NamedTuple):
    """The constants of the critic's step c₀c₁ / (c₁ + t^⅔) and the actor's b₀b₁ / (b₁ + t)."""

    critic_scale: float
    critic_delay: float
    actor_scale: float
    actor_delay: float


class PublishedResult(NamedTuple):
    """The paper's step sizes for one experiment, and the mean gain that it reports."""

    step_sizes: StepSizes
    mean_gain: float
    standard_error: float


SIZES = {
    "small": ProblemSize(
        {"states": 30, "actions": 4, "outcomes": 2, "bits": 8, "ones": 3}, 100, 1_000_000
    ),
    "large": ProblemSize(
        {"states": 100, "actions": 10, "outcomes": 3, "bits": 20, "ones": 5}, 20, 4_000_000
    ),
}
PUBLISHED_RESULTS = {
    ("small", "plain"): PublishedResult(StepSizes(0.1, 1e3, 0.01, 1e5), 0.780, 0.025),
    ("small", "natural"): PublishedResult(StepSizes(0.1, 1e4, 0.001, 1e4), 0.835, 0.025),
    ("large", "plain"): PublishedResult(StepSizes(0.1, 1e6, 0.01, 1e8), 0.816, 0.018),
    ("large", "natural"): PublishedResult(StepSizes(0.1, 1e4, 0.001, 1e5), 0.992, 0.014),
}


@jaxrisk.pytree_dataclass
class CriticSchedule(Schedule):
    """The paper's critic step size: scale / (1 + (iteration / delay) ** exponent)."""

    def __call__(self, iteration):
        return self.scale / (1 + (iteration / self.delay) ** self.exponent)


def build_published_algorithm(step_sizes, natural, rollout_length):
    """Return the paper's algorithm, with the updates of θ summed over `rollout_length` steps.

    The critics are still updated after every transition.
    """
    critic_step = CriticSchedule(
        step_sizes.critic_scale, 2 / 3, step_sizes.critic_delay**1.5 / rollout_length
    )
    actor_step = Schedule(
        step_sizes.actor_scale * rollout_length, 1.0, step_sizes.actor_delay / rollout_length
    )
    compatible = None
    if natural:
        compatible = CompatibleCritic(natural=True, step=critic_step, normalise=False)
    return jaxrisk.algorithms.rs_ac(
        gradient=AverageRewardEstimator(rollout_length, centre=False, compatible=compatible),
        critic=AverageCritic(step=critic_step, mean_rate=0.95, normalise=False),
        actor=Actor(actor_step, "sgd", lower=-1e6, upper=1e6, reach=np.inf, average=0.0),
        multiplier=Multiplier(Schedule(0.0)),
    )


def train_with_jaxrisk(problems, step_sizes, natural, transitions, update_count):
    """Train on every problem with about `update_count` updates of θ, and return the gains."""
    rollout_length = max(1, transitions // update_count)
    algorithm = build_published_algorithm(step_sizes, natural, rollout_length)
    return jaxrisk.sweep(algorithm, problems, seeds=1, transitions=transitions)["mean"].values


def train_with_numba(problems, step_sizes, natural, transitions):
    """Train on every problem with an update of θ per transition, and return the gains."""
    from baselines.bhatnagar import train_instances

    batch = jaxrisk.stack(problems)
    shape = *batch.action_mask.shape, -1
    thetas = train_instances(
        batch.probability.reshape(shape).cumsum(axis=-1),
        batch.next_state.astype(int).reshape(shape),
        batch.reward.reshape(shape),
        batch.reward_noise[0, 0],
        batch.features.critic,
        step_sizes,
        natural,
        transitions,
    )
    policies = map(jaxrisk.probabilities_of, problems, thetas)
    return np.array([moments.mean for moments in map(jaxrisk.evaluate, problems, policies)])


def reproduce_result(size, method, published, args):
    """Run one experiment, and print its mean gain beside the published one."""
    start_time = time.perf_counter()
    problems = [
        jaxrisk.load("garnet", **size.settings, seed=seed, average=True).problem
        for seed in range(size.instance_count)
    ]
    actor_scale = published.step_sizes.actor_scale * args.actor_factor
    step_sizes = published.step_sizes._replace(actor_scale=actor_scale)
    natural = method == "natural"
    if args.numba:
        gains = train_with_numba(problems, step_sizes, natural, size.transitions)
    else:
        gains = train_with_jaxrisk(problems, step_sizes, natural, size.transitions, args.updates)
    standard_error = gains.std(ddof=1) / size.instance_count**0.5
    difference = gains.mean() - published.mean_gain
    print_row(
        "Garnet({states}, {actions}, {outcomes})".format(**size.settings),
        method,
        f"{gains.mean():.3f} ± {standard_error:.3f}",
        f"{published.mean_gain:.3f} ± {published.standard_error:.3f}",
        f"{difference / np.hypot(standard_error, published.standard_error):+.1f}",
        f"{time.perf_counter() - start_time:.0f}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--methods", nargs="+", default=["plain", "natural"])
    parser.add_argument("--updates", type=int, default=20_000, help="updates of θ per run")
    parser.add_argument(
        "--numba", action="store_true", help="run a baseline that updates θ after every transition"
    )
    parser.add_argument("--actor-factor", type=float, default=1.0, help="scales the actor's step")
    args = parser.parse_args()
    print_header("problem", "method", "gain", "published", "difference in standard errors", "s")
    for (size_name, method), published in PUBLISHED_RESULTS.items():
        if size_name in args.sizes and method in args.methods:
            reproduce_result(SIZES[size_name], method, published, args)


if __name__ == "__main__":
    main()
