"""Measures training on Gymnasium environments, and the cost of a callback."""

import argparse
import time

import jax
import numpy as np
from gymnasium_ppo import DISCOUNTS
from processes import print_header, print_row, run_module, run_sections

import jaxrisk


def measure_peer(args):
    print_header("environment", "library", "scores", "median s")
    for name in DISCOUNTS:
        for library, options in (("jaxrisk", {}), ("sb3", {"python": args.sb3_python})):
            results = [
                run_module("gymnasium_ppo", library, name, seed, **options).json
                for seed in range(args.seeds)
            ]
            scores = ", ".join(f"{result['score']:.0f}" for result in results)
            seconds = np.median([result["seconds"] for result in results])
            print_row(name, library, scores, f"{seconds:.1f}")


def measure_cvar(args):
    arguments = "solve", "gym/CartPole-v1", "--maximize", "cvar", "--tail", 0.2, "--json"
    result = run_module("jaxrisk", *arguments)
    print_header("cvar", "interval", "episodes", "s")
    print_row(*map(result.json.get, ("cvar", "cvar_interval", "episodes")), f"{result.seconds:.0f}")


def measure_callback(args):
    problem = jaxrisk.load("gridworld").problem
    learner = jaxrisk.score()
    calls = {
        "train": lambda callback: jaxrisk.train(
            learner, problem, jax.random.key(0), 2e7, callback=callback
        ),
        "sweep": lambda callback: jaxrisk.sweep(learner, problem, seeds=8, callback=callback),
    }
    print_header("function", "without, s", "with, s", "cost, %")
    for name, call in calls.items():
        seconds = np.zeros((8, 2))
        for repeat, has_callback in np.ndindex(seconds.shape):
            start_time = time.perf_counter()
            jax.block_until_ready(call([].append if has_callback else None))
            seconds[repeat, has_callback] = time.perf_counter() - start_time
        without, with_callback = seconds.min(axis=0)
        cost = 100 * (with_callback / without - 1)
        print_row(name, f"{without:.3f}", f"{with_callback:.3f}", f"{cost:.1f}")


SECTIONS = {"peer": measure_peer, "cvar": measure_cvar, "callback": measure_callback}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sb3-python", help="a Python interpreter with Stable-Baselines3")
    parser.add_argument("--seeds", type=int, default=2)
    run_sections(parser, SECTIONS)


if __name__ == "__main__":
    main()
