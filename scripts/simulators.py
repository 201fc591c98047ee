"""Runs the experiments on simulators: traffic signals, the portfolio and a gymnax bandit.

Unrecognized options are passed on to the `jaxrisk` command.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import xarray as xr
from processes import print_header, print_row, run_module

import jaxrisk


def format_interval(values, digits=2):
    """Format the mean of `values` with the half-width of its 95% confidence interval."""
    half_width = 1.96 * np.std(values, ddof=1) / np.sqrt(np.size(values))
    return f"{np.mean(values):.{digits}f} ± {half_width:.{digits}f}"


def run_traffic(args):
    """Run `jaxrisk run traffic`, and compare constrained and risk-neutral runs seed by seed."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        output_directory = (args.out or Path(temporary_directory)).resolve()
        command = ["jaxrisk", "run", "traffic", "--out", output_directory, "--report"]
        process = run_module(*command, *args.jaxrisk_options)
        results = xr.load_dataset(output_directory / "results.nc")
    print(f"{process.seconds:.0f} s and {process.peak_mib:.0f} MiB, including the report")
    print_header(
        "algorithm",
        "risk-neutral mean",
        "risk-neutral std",
        "constrained mean",
        "constrained std",
        "change in mean",
        "change in std",
        "feasible",
    )
    for name in results["algorithm"].values:
        runs = results.sel(algorithm=name)
        neutral_mean, constrained_mean = runs["mean"].values
        neutral_std, constrained_std = runs["variance"].values ** 0.5
        _, is_feasible = runs["feasible"].values
        statistics = [
            neutral_mean,
            neutral_std,
            constrained_mean,
            constrained_std,
            constrained_mean - neutral_mean,
            constrained_std - neutral_std,
        ]
        print_row(f"`{name}`", *map(format_interval, statistics), f"{is_feasible.mean():.0%}")


def run_portfolio(args):
    """Run `jaxrisk solve portfolio` with each algorithm, under the same bound and budget."""
    print_header(
        "algorithm",
        "mean",
        "variance",
        "feasible",
        "risk-neutral mean",
        "risk-neutral variance",
        "M transitions",
        "s",
    )
    command = ["jaxrisk", "solve", "portfolio", "--max-variance", args.limit, "--json"]
    for name in args.algorithms:
        process = run_module(*command, "--algorithm", name, *args.jaxrisk_options)
        report = process.json
        estimates = [
            "{:.4f} ({:.4f} to {:.4f})".format(report[key], *report[f"{key}_interval"])
            for key in ("mean", "variance")
        ]
        print_row(
            f"`{name}`",
            *estimates,
            report["feasible"],
            f"{report['neutral_mean']:.3f}",
            f"{report['neutral_variance']:.3f}",
            f"{report['transitions'] / 1e6:.0f}",
            f"{process.seconds:.0f}",
        )


def run_bandit(args):
    """Train `score` with its default networks on gymnax's GaussianBandit-misc.

    One arm pays 0. The other is noisy, and its mean is resampled around 0 for every episode.
    """
    import gymnax

    environment, params = gymnax.make("GaussianBandit-misc")
    model = jaxrisk.from_gymnax(environment, params.replace(mean_mu=0.0, sigma_l=0.5))
    uniform = jaxrisk.distribution(model).estimate_statistics().value
    print(f"uniform policy: mean {uniform.mean:.1f}, variance {uniform.variance:.0f}")
    bounds = [np.inf, 1000]
    results = jaxrisk.sweep("score", model, seeds=8, settings={"risk.max_variance": bounds})
    print_header("variance bound", "mean", "variance")
    for index, bound in enumerate(bounds):
        mean = format_interval(results["mean"].values[index])
        variance = format_interval(results["variance"].values[index], digits=0)
        print_row(bound, mean, variance)


def main():
    experiments = {"traffic": run_traffic, "portfolio": run_portfolio, "bandit": run_bandit}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=experiments)
    parser.add_argument("--out", type=Path, help="the output directory of the traffic sweep")
    parser.add_argument("--limit", type=float, default=0.5, help="the portfolio's variance bound")
    parser.add_argument("--algorithms", nargs="*", default=["score", "tamar", "mvp"])
    args, jaxrisk_options = parser.parse_known_args()
    args.jaxrisk_options = jaxrisk_options
    jaxrisk.fuse_larger_loops()
    experiments[args.experiment](args)


if __name__ == "__main__":
    main()
