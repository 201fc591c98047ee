"""Times risk-neutral `ppo` beside Rejax's tuned PPO on gymnax's CartPole and Pendulum.

Each side is a new process that trains every seed and evaluates it, without a compilation cache.
"""

import argparse
import json

import numpy as np
from processes import print_header, print_row, run_module

TASKS = {"CartPole-v1": (100_000, 500), "Pendulum-v1": (300_000, -200)}
"""The transitions of a run of `ppo`, and the mean return that counts as solved."""


def train_seeds(name, seed_count):
    import jaxrisk

    problem = jaxrisk.from_gymnax(name)
    results = jaxrisk.sweep("ppo", problem, seeds=seed_count, transitions=TASKS[name][0])
    print(json.dumps({"returns": results["mean"].values.tolist()}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rejax_python", help="a Python with rejax==0.1.3 and gymnax==0.0.9")
    parser.add_argument("--seeds", type=int, default=16)
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        train_seeds(args.worker, args.seeds)
        return
    print_header("task", "library", "solved seeds", "median return", "s")
    for name, (_, target) in TASKS.items():
        own_options = args.rejax_python, f"--seeds={args.seeds}", f"--worker={name}"
        processes = {
            "jaxrisk": run_module("classic_control", *own_options),
            "Rejax": run_module("rejax_ppo", name, args.seeds, python=args.rejax_python),
        }
        for library, process in processes.items():
            returns = np.array(process.json["returns"])
            solved_count = np.sum(returns.round() >= target)
            print_row(
                name, library, solved_count, f"{np.median(returns):.0f}", f"{process.seconds:.1f}"
            )


if __name__ == "__main__":
    main()
