"""Differential test of `evaluate`, `distribution` and `solve` against `oracle.py`.

The cases are small random MDPs. Rewards span 20 orders of magnitude and probabilities go down to
1e-12. The models have traps, unreachable states and discounts up to 1. A case depends only on its
seed.
"""

import argparse
import collections
import contextlib
import math
import sys
from fractions import Fraction
from unittest import mock

import jax
import numpy as np
import oracle
from differential_bounds import check_upper_bounds

import jaxrisk
from jaxrisk.evaluation import atoms, bounded, policy_return
from jaxrisk.planning import linear
from jaxrisk.policies.adaptive import AdaptivePolicy

RISK_OBJECTIVE_INTERVAL = 10
"""One case in this many also solves for a risk-sensitive objective, which needs a compilation."""
DEFAULT_WORK_INTERVAL = 23
"""One case in this many bounds its distributions with the default amount of work."""
CONSTRAINTS = (
    "max_variance",
    "min_cvar",
    "min_entropic",
    "max_chance",
    "min_evar",
    "max_semivariance",
    "min_mean",
)
AVERAGE_REWARD_CONSTRAINTS = ("max_variance", "min_mean")
OBJECTIVES = (
    {"maximize": "cvar"},
    {"maximize": "entropic"},
    {"maximize": "evar"},
    {"maximize": "sharpe"},
    {"minimize": "chance"},
    {"minimize": "semivariance"},
)
ACTION_COUNT = 3
MAX_EVAR_ATOMS = 64
"""The oracle's EVaR is too slow for more atoms."""
EXACT_TOLERANCE = Fraction(1, 10**9)
"""The relative error that is allowed for a statistic reported as exact."""


def sample_outcome_rows(rng, state_count, is_acyclic):
    """Return (state, action, next state, probability, reward, noise) rows of a random MDP.

    The last state is terminal.
    """
    max_exponent = rng.choice([0, 3, 10], p=[0.3, 0.2, 0.5])
    has_noise = rng.random() < 0.15
    loss_probability = rng.choice([0.5, 0.9])
    rows = []
    for state in range(state_count - 1):
        for action in range(rng.integers(1, ACTION_COUNT + 1)):
            count = rng.integers(1, 4)
            is_rare = rng.random(count) < 0.25
            weights = np.where(is_rare, 10 ** rng.uniform(-12, -2, count), rng.random(count) + 0.05)
            for probability in weights / weights.sum():
                digit = rng.integers(1, 10)
                magnitude = float(digit * 10.0 ** rng.integers(-max_exponent, max_exponent + 1))
                reward = magnitude if rng.random() > 0.2 else 0.0
                if rng.random() < loss_probability:
                    reward = -reward
                noise = magnitude if has_noise and rng.random() < 0.4 else 0.0
                next_state = int(rng.integers(state + 1 if is_acyclic else 0, state_count))
                rows.append((state, action, next_state, float(probability), reward, noise))
    return rows


def make_oracle_policy(policy):
    """Wrap a jaxrisk policy that is not a mixture for `oracle.enumerate_returns`."""

    def get_probabilities(state, time, accumulated_return):
        row = policy.get_row_index(np.intp(state), np.intp(time), float(accumulated_return))
        return policy.probabilities[row]

    return get_probabilities


def parse_measure_name(constraint):
    """Return the measure that a constraint keyword bounds, such as "cvar" for "min_cvar"."""
    return constraint.partition("_")[2]


class Case:
    """One random model, and the results of comparing jaxrisk with the oracle on it.

    Attributes:
      false_claims: A description of every result that contradicts the oracle.
      counts: The numbers of queries, compared statistics, errors and so on.
    """

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        self.seed = seed
        self.rng = rng
        state_count = int(rng.integers(2, 6))
        criterion = rng.choice(["discounted", "total", "acyclic", "horizon", "average"])
        discount = float(rng.choice([0, 0.01, 0.3, 0.9, 0.999, 1 - 1e-9]))
        if criterion in ("total", "average") or (criterion != "discounted" and rng.random() < 0.5):
            discount = 1.0
        horizon = int(rng.integers(1, 6)) if criterion == "horizon" else None
        rows = sample_outcome_rows(rng, state_count, criterion == "acyclic")
        is_average = criterion == "average"
        self.mdp = oracle.Mdp.from_rows(rows, state_count, discount, horizon, is_average)
        self.rows = rows
        self.labels = jaxrisk.Labels.from_counts(state_count, ACTION_COUNT)
        self.model = jaxrisk.Model(self.build_problem(), self.labels)
        scale = abs(rows[rng.integers(len(rows))][4]) or 1.0
        self.settings = {
            "tail": float(rng.choice([0.01, 0.1, 0.5, 0.9])),
            "aversion": float(rng.uniform(0.1, 3) / scale),
            "level": float(scale * rng.uniform(-2, 2)),
        }
        self.false_claims = []
        self.counts = collections.Counter()

    def build_problem(self, costs=None):
        """Return the model as a jaxrisk problem, with any `costs` of its rows by name."""
        *columns, noise = zip(*self.rows, strict=True)
        problem = jaxrisk.from_outcomes(
            *columns,
            reward_noise=noise,
            discount=float(self.mdp.discount),
            labels=self.labels,
            costs=costs,
        )
        if self.mdp.horizon:
            return jaxrisk.with_horizon(problem, self.mdp.horizon)
        return jaxrisk.with_average_reward(problem) if self.mdp.average else problem

    @property
    def error_count(self):
        """The number of queries that have a result, but for which jaxrisk raised InputError."""
        return sum(count for name, count in self.counts.items() if name.startswith("InputError"))

    def run(self, solve_risk_objective):
        """Run every check that applies to the model, and return `self`."""
        with contextlib.ExitStack() as stack:
            for patch in self.list_patches():
                stack.enter_context(patch)
            policy = self.sample_policy()
            self.check_evaluate(policy)
            self.check_optimum()
            if not self.mdp.average:
                self.check_distribution(policy)
                if self.mdp.horizon or self.mdp.discount < 0.5:
                    self.check_distribution(self.sample_adaptive_policy())
            if solve_risk_objective:
                self.check_risk_objective()
        return self

    def list_patches(self):
        """Return the patches that force this case onto the code paths of large models."""
        patches = []
        if self.seed % 3 == 0:
            patches.append(mock.patch.object(linear, "MAX_DENSE_STATES", 0))
            patches.append(mock.patch.object(linear, "MAX_ELIMINATION_STATES", 0))
        if self.seed % DEFAULT_WORK_INTERVAL:
            # The bounds must also hold with coarser grids and earlier truncation.
            patches.append(mock.patch.object(bounded, "DEFAULT_WORK", 4e5))
            patches.append(mock.patch.object(bounded, "MAX_ENTROPIC_STEPS", 64))
            patches.append(mock.patch.object(bounded, "MAX_SEARCH_STEPS", 8))
            patches.append(mock.patch.object(atoms, "MAX_TOTAL_WORK", 4e6))
        if self.seed % 4 == 0:
            patches.append(mock.patch.object(policy_return, "ENUMERATION_WORK_FRACTION", 0))
        return patches

    def sample_policy(self, is_deterministic=False):
        mask = self.model.action_mask
        weights = self.rng.random(mask.shape) * mask
        if is_deterministic or self.rng.random() < 0.5:
            weights = (weights == weights.max(axis=1, keepdims=True)).astype(float)
        return jaxrisk.TabularPolicy.from_probabilities(
            self.model, weights / weights.sum(axis=1, keepdims=True)
        )

    def sample_adaptive_policy(self):
        """Return a mixture of 2 policies, with 3 times and 4 levels of the accumulated return."""
        state_count = len(self.model.labels.states)
        rows = np.vstack([self.sample_policy().probabilities[:state_count] for _ in range(3)])
        row_offsets = self.rng.integers(3, size=(2, 3, state_count, 4)) * state_count
        return AdaptivePolicy(
            mixture_weights=np.array([0.25, 0.75]),
            thresholds=np.array([0, self.settings["level"]]),
            row_indices=(row_offsets + np.arange(state_count)[:, None]).astype(np.uint8),
            probabilities=rows,
            discounted_values=np.zeros((1, 1)),
            scale=np.array([abs(self.settings["level"])]),
            surplus_edges=np.sort(self.rng.normal(size=3)),
            labels=self.model.labels.to_tuples(),
        )

    def compute_reference(self, policy, include_tail=True):
        """Return (low, high) for every statistic that the oracle can bound.

        Returns None if the return of `policy` is undefined.
        """
        reference = {}
        mdp = self.mdp
        if isinstance(policy, jaxrisk.TabularPolicy):
            by_time = policy.probabilities.reshape(policy.time_count, -1, ACTION_COUNT)
            chains = [mdp.build_chain(probabilities) for probabilities in by_time]
            moments = oracle.compute_moments(mdp, chains)
            if moments is None:
                return None
            mean, variance = moments
            reference = {"mean": (mean, mean), "variance": (variance, variance)}
            if include_tail and mdp.discount == 1 and not mdp.horizon and len(chains) == 1:
                entropic = oracle.compute_total_entropic(chains[0], self.settings["aversion"])
                if entropic is not None:
                    reference["entropic"] = (entropic, entropic)
            components = [(1, policy)]
        else:
            weights = [Fraction(weight) for weight in policy.mixture_weights]
            components = [
                (weight / sum(weights), policy.get_component(index))
                for index, weight in enumerate(weights)
            ]
        if not include_tail:
            return reference
        lower_atoms = []
        upper_atoms = []
        for weight, component in components:
            bounds = oracle.enumerate_returns(mdp, make_oracle_policy(component))
            if bounds is None:
                return reference
            lower_atoms += [(value, weight * mass) for value, mass in bounds[0]]
            upper_atoms += [(value, weight * mass) for value, mass in bounds[1]]
        return self.compute_atom_statistics(sorted(lower_atoms), sorted(upper_atoms)) | reference

    def compute_atom_statistics(self, lower_atoms, upper_atoms):
        """Bound the statistics of a return that lies between two discrete distributions."""
        tail = Fraction(self.settings["tail"])
        level = self.settings["level"]
        functions = {
            "mean": lambda returns: sum(value * mass for value, mass in returns),
            "cvar": lambda returns: oracle.compute_cvar(returns, tail),
            "entropic": lambda returns: oracle.compute_entropic(returns, self.settings["aversion"]),
            "chance": lambda returns: sum(mass for value, mass in returns if value < level),
        }
        if len(lower_atoms) <= MAX_EVAR_ATOMS:
            functions["evar"] = lambda returns: oracle.compute_evar(returns, self.settings["tail"])
        is_complete = lower_atoms == upper_atoms
        distributions = [lower_atoms] if is_complete else [lower_atoms, upper_atoms]
        reference = {}
        for name, function in functions.items():
            values = [function(returns) for returns in distributions]
            reference[name] = (min(values), max(values))
        # The probabilities are floats, so a tail that ends at an atom's edge can round either way.
        tail_rounding = Fraction(1, 10**13)
        reference["var"] = (
            oracle.compute_quantile(lower_atoms, tail * (1 - tail_rounding)),
            oracle.compute_quantile(upper_atoms, tail * (1 + tail_rounding)),
        )
        if is_complete:
            mean, _ = reference["mean"]
            variance = sum(mass * (value - mean) ** 2 for value, mass in lower_atoms)
            semivariance = sum(mass * min(value - mean, 0) ** 2 for value, mass in lower_atoms)
            reference["variance"] = (variance, variance)
            reference["semivariance"] = (semivariance, semivariance)
        return reference

    def compare_statistics(self, query, estimates, reference):
        """Record every estimate whose bounds exclude the reference (see docs/guarantees.md)."""
        std = Fraction(math.sqrt(reference.get("variance", estimates["variance"])[0]))
        mean = Fraction(estimates["mean"][0])
        for name in estimates.keys() & reference.keys():
            value, low, high = estimates[name]
            expected_low, expected_high = reference[name]
            is_exact = low == high
            self.counts["statistics"] += 1
            self.counts["exact statistics"] += is_exact
            tolerance = Fraction(1, 10**60)
            if math.isfinite(value):
                relative_tolerance = EXACT_TOLERANCE if is_exact else Fraction(1, 10**15)
                tolerance += abs(Fraction(value)) * relative_tolerance
            if is_exact and name in ("variance", "semivariance"):
                if value == 0:
                    tolerance += (mean / 10**14) ** 2
            elif is_exact and name != "chance" and abs(value) <= std / 10**12:
                tolerance += std / 10**12
            overlaps = low <= expected_high + tolerance and expected_low - tolerance <= high
            if not (overlaps and low <= value <= high):
                expected = (float(expected_low), float(expected_high))
                self.false_claims.append(f"{query}: {name} {estimates[name]}, expected {expected}")

    @contextlib.contextmanager
    def track_query(self, query, has_result):
        """Check that the block raises InputError if and only if the query has no result.

        An unnecessary error is counted, and a missing one is a false claim.
        """
        self.counts["queries with a result"] += has_result
        try:
            yield
        except jaxrisk.InputError:
            self.counts[f"InputError: {query}"] += has_result
        else:
            if not has_result:
                self.false_claims.append(f"{query}: returned a result, but none exists")

    def check_evaluate(self, policy):
        reference = self.compute_reference(policy, include_tail=False)
        with self.track_query("evaluate", reference is not None):
            mean, variance = map(float, jaxrisk.evaluate(self.model, policy.probabilities))
            if math.isnan(mean):
                raise jaxrisk.InputError
            if reference is None:
                return
            expected_mean = float(reference["mean"][0])
            expected_variance = float(reference["variance"][0])
            mean_tolerance = 1e-9 * (abs(expected_mean) + math.sqrt(expected_variance))
            variance_tolerance = 1e-9 * (expected_variance + 1e-9 * mean**2)
            if not (
                abs(mean - expected_mean) <= mean_tolerance
                and abs(variance - expected_variance) <= variance_tolerance
            ):
                self.false_claims.append(f"evaluate: {mean}, {variance}, expected {reference}")

    def check_distribution(self, policy):
        reference = self.compute_reference(policy)
        with self.track_query("distribution", reference is not None):
            returns = jaxrisk.distribution(self.model, policy)
            if returns.episodes:
                self.counts["sampled"] += 1
            elif reference:
                estimates = returns.measures(**self.settings)
                self.compare_statistics("distribution", estimates, reference)

    def check_optimum(self):
        optimal_mean = oracle.compute_optimal_mean(self.mdp)
        with self.track_query("optimum", optimal_mean not in (None, math.inf)):
            solution = jaxrisk.solve(self.model)
            self.counts["proved optima"] += solution.optimal
            self.check_solution("optimum", solution, {}, optimal_mean)

    def check_risk_objective(self):
        """Solve for an objective, or for a constraint that some deterministic policy satisfies."""
        choices = AVERAGE_REWARD_CONSTRAINTS if self.mdp.average else CONSTRAINTS + OBJECTIVES
        objective = choices[self.seed // RISK_OBJECTIVE_INTERVAL % len(choices)]
        witness = self.sample_policy(is_deterministic=True)
        reference = self.compute_reference(witness, include_tail=not self.mdp.average)
        optimal_mean = oracle.compute_optimal_mean(self.mdp)
        if reference is None or optimal_mean == math.inf:
            return
        if isinstance(objective, str):
            low, high = reference.get(parse_measure_name(objective), (-math.inf, math.inf))
            bound = low - abs(low) / 100 if objective.startswith("min") else high * 1.01
            if not math.isfinite(bound) or (objective == "max_chance" and bound >= 1):
                return
            objective = {objective: float(bound)}
        settings = {} if self.mdp.average else self.settings
        with self.track_query("risk objective", has_result=True):
            solution = jaxrisk.solve(self.model, seeds=8, transitions=2e6, **objective, **settings)
            self.counts["risk objectives"] += 1
            self.counts["risk objectives left infeasible"] += not solution.feasible
            self.check_solution(str(objective), solution, objective, optimal_mean)
            if "maximize" not in objective and solution.risk.name == "mean":
                low, _ = reference["mean"]
                if low > solution.upper_bound:
                    self.false_claims.append(f"{objective}: {float(low)} exceeds upper_bound")

    def check_solution(self, query, solution, objective, optimal_mean):
        """Check a solution's statistics, and its claims to be optimal and feasible."""
        if solution.returns and solution.returns.episodes:
            self.counts["sampled"] += 1
            return
        reference = self.compute_reference(solution.policy, bool(solution.measures))
        if reference is None:
            self.false_claims.append(f"{query}: the policy's return never ends")
            return
        names = ("mean", "variance", *solution.measures)
        self.compare_statistics(
            query, {name: solution.get_estimate(name) for name in names}, reference
        )
        std = math.sqrt(solution.variance)
        if solution.optimal and solution.risk.is_risk_neutral:
            regret = optimal_mean - reference["mean"][0]
            if regret > 2e-9 * abs(optimal_mean) + 1e-12 * std:
                self.false_claims.append(
                    f"{query}: {solution.mean} is not optimal: {float(optimal_mean)}"
                )
        for name, bound in objective.items():
            if solution.feasible and name in CONSTRAINTS and parse_measure_name(name) in reference:
                low, high = reference[parse_measure_name(name)]
                violation = bound - high if name.startswith("min") else low - bound
                tolerance = 1e-9 * abs(bound)
                if bound == 0 and name != "max_chance":
                    tolerance = (1e-14 * solution.mean) ** 2 if "variance" in name else 1e-12 * std
                if violation > tolerance:
                    self.false_claims.append(f"{query}: not feasible: {float(low), float(high)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--start-seed", type=int, default=0, help="the seed of the first case")
    parser.add_argument("--cases", type=int, default=5000, help="the number of cases")
    parser.add_argument(
        "--no-risk-objectives", action="store_true", help="solve only for the optimal mean"
    )
    parser.add_argument("--only-bounds", action="store_true", help="test only upper_bound")
    args = parser.parse_args()
    jax.config.update("jax_disable_most_optimizations", True)
    totals = collections.Counter()
    for seed in range(args.start_seed, args.start_seed + args.cases):
        solve_risk_objective = seed % RISK_OBJECTIVE_INTERVAL == 0 and not args.no_risk_objectives
        case = Case(seed)
        if not args.only_bounds:
            case.run(solve_risk_objective)
        check_upper_bounds(case)
        totals += case.counts
        totals["cases"] += 1
        totals["cases with an InputError"] += case.error_count > 0
        totals["false claims"] += len(case.false_claims)
        for claim in case.false_claims:
            print(f"seed {seed}: {claim}", flush=True)
        if seed % 200 == 0:
            jax.clear_caches()  # Every model shape adds compiled programs.
    for name in sorted({*totals, "false claims"}):
        print(f"{name}: {totals[name]:,}")
    sys.exit(bool(totals["false claims"]))


if __name__ == "__main__":
    main()
