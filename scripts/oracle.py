"""Reference results for tiny MDPs, in rational and 80-digit decimal arithmetic.

The module imports nothing from jaxrisk, so that it cannot repeat the library's errors. A *chain* is
a list of outcomes for each state, and *atoms* are (return, probability) pairs in ascending order.
"""

import decimal
import itertools
import math
from collections import defaultdict
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

HIGH_PRECISION = decimal.Context(80, Emin=decimal.MIN_EMIN, Emax=decimal.MAX_EMAX, traps=[])
MAX_PATHS = 200
MAX_STEPS = 16
"""Without a horizon, the enumeration of paths stops at either of these limits."""


class Outcome(NamedTuple):
    probability: Fraction
    next_state: int
    reward: Fraction
    noise_variance: Fraction


class Mdp(NamedTuple):
    """An MDP that starts in state 0."""

    outcomes: list[dict[int, list[Outcome]]]
    """Indexed by state and then by action."""
    discount: Fraction
    horizon: int | None
    average: bool

    @classmethod
    def from_rows(cls, rows, state_count, discount, horizon, average):
        """Build an MDP from (state, action, next state, probability, reward, noise) rows."""
        outcomes = [defaultdict(list) for _ in range(state_count)]
        for state, action, next_state, probability, reward, noise in rows:
            outcomes[state][action].append(
                Outcome(Fraction(probability), next_state, Fraction(reward), Fraction(noise) ** 2)
            )
        for state, actions in enumerate(outcomes):
            if not actions:
                actions[0].append(Outcome(Fraction(1), state, Fraction(0), Fraction(0)))
            for action, row in actions.items():
                total = sum(outcome.probability for outcome in row)
                actions[action] = [
                    outcome._replace(probability=outcome.probability / total) for outcome in row
                ]
        return cls(list(map(dict, outcomes)), Fraction(discount), horizon, average)

    def mix_actions(self, state, probabilities):
        """Return the outcomes of `state` under the action distribution `probabilities`."""
        total = sum(map(Fraction, probabilities))
        return [
            outcome._replace(probability=outcome.probability * Fraction(weight) / total)
            for action, weight in enumerate(probabilities)
            if weight
            for outcome in self.outcomes[state][action]
        ]

    def build_chain(self, policy):
        return [self.mix_actions(state, row) for state, row in enumerate(policy)]

    def list_deterministic_chains(self):
        return itertools.product(*(actions.values() for actions in self.outcomes))


def find_reachable(chain, state):
    reached = {state}
    while True:
        successors = {outcome.next_state for source in reached for outcome in chain[source]}
        if successors <= reached:
            return reached
        reached |= successors


def solve_linear(weights, target, states):
    """Solve v = target + weights · v on `states`, by elimination with no pivoting.

    Returns:
      v by state, or None if a pivot is not positive: the spectral radius is then at least 1.
    """
    states = sorted(states)
    rows = [[(i == j) - weights[i][j] for j in states] + [target[i]] for i in states]
    for index in range(len(rows)):
        pivot = rows[index][index]
        if not pivot > 0:
            return None
        rows[index] = [entry / pivot if entry else 0 for entry in rows[index]]
        for other, row in enumerate(rows):
            if other != index and row[index]:
                rows[other] = [a - row[index] * b for a, b in zip(row, rows[index], strict=True)]
    return defaultdict(int, {state: row[-1] for state, row in zip(states, rows, strict=True)})


def compute_expectation(outcomes, function):
    return sum(outcome.probability * function(outcome) for outcome in outcomes)


def compute_discounted_sum(chain, discount, states, reward):
    """Return the expected discounted sum of `reward(outcome)` until the chain leaves `states`."""
    weights = [defaultdict(Fraction) for _ in chain]
    for state in states:
        for outcome in chain[state]:
            weights[state][outcome.next_state] += discount * outcome.probability
    target = [compute_expectation(outcomes, reward) for outcomes in chain]
    return solve_linear(weights, target, states)


def find_reward_reaching_states(chain):
    """Return the states that are reachable from state 0, and that can reach a nonzero reward."""
    has_reward = [any(outcome.reward or outcome.noise_variance for outcome in row) for row in chain]
    return {
        state
        for state in find_reachable(chain, 0)
        if any(has_reward[descendant] for descendant in find_reachable(chain, state))
    }


def compute_class_gains(chain, reward):
    """Return the long-run average of `reward` in each recurrent state that state 0 can reach."""
    gains = {}
    for state in find_reachable(chain, 0):
        members = find_reachable(chain, state)
        if all(state in find_reachable(chain, other) for other in members):
            # The gain is the reward per step of one cycle from `state` back to itself.
            cycle = [
                [
                    outcome._replace(next_state=-1) if outcome.next_state == state else outcome
                    for outcome in row
                ]
                for row in chain
            ]
            total = compute_discounted_sum(cycle, 1, members, reward)[state]
            gains[state] = total / compute_discounted_sum(cycle, 1, members, lambda _: 1)[state]
    return gains


def compute_gain(chain, reward):
    """Return the long-run average of `reward` from state 0."""
    gains = compute_class_gains(chain, reward)
    transient = find_reachable(chain, 0) - gains.keys()
    transient_gains = compute_discounted_sum(
        chain, 1, transient, lambda outcome: gains.get(outcome.next_state, 0)
    )
    return (transient_gains | gains)[0]


def compute_moments(mdp, chains):
    """Return the mean and the variance under one chain per time, or None if undefined."""
    discount = mdp.discount

    def make_mean_target(mean):
        return lambda outcome: outcome.reward + discount * mean[outcome.next_state]

    def make_square_reward(mean):
        """Return the reward term of the Bellman equation for the second moment."""
        return lambda outcome: (
            outcome.reward**2
            + outcome.noise_variance
            + 2 * discount * outcome.reward * mean[outcome.next_state]
        )

    mean = defaultdict(int)
    square = defaultdict(int)
    if mdp.average:
        gain = compute_gain(chains[0], lambda outcome: outcome.reward)
        return gain, compute_gain(chains[0], make_square_reward(mean)) - gain**2
    if not mdp.horizon:
        states = (
            find_reward_reaching_states(chains[-1])
            if len(chains) == 1
            else range(len(mdp.outcomes))
        )
        mean = compute_discounted_sum(chains[-1], discount, states, make_mean_target(mean))
        if mean is None:
            return None
        square = compute_discounted_sum(chains[-1], discount**2, states, make_square_reward(mean))
    for time in reversed(range(mdp.horizon or len(chains) - 1)):
        chain = chains[min(time, len(chains) - 1)]
        square = [
            compute_expectation(row, make_square_reward(mean))
            + discount**2 * sum(outcome.probability * square[outcome.next_state] for outcome in row)
            for row in chain
        ]
        mean = [compute_expectation(row, make_mean_target(mean)) for row in chain]
    return mean[0], square[0] - mean[0] ** 2


def compute_optimal_mean(mdp):
    """Return the optimal mean: infinite if it is unbounded, and None if no policy's return ends."""
    if mdp.horizon:
        values = [0] * len(mdp.outcomes)
        for _ in range(mdp.horizon):
            values = [
                max(
                    sum(
                        outcome.probability
                        * (outcome.reward + mdp.discount * values[outcome.next_state])
                        for outcome in row
                    )
                    for row in actions.values()
                )
                for actions in mdp.outcomes
            ]
        return values[0]
    means = []
    for chain in mdp.list_deterministic_chains():
        moments = compute_moments(mdp, [chain])
        if moments is not None:
            means.append(moments[0])
        elif max(compute_class_gains(chain, lambda outcome: outcome.reward).values()) > 0:
            return math.inf
    return max(means, default=None)


def enumerate_returns(mdp, policy):
    """Return the atoms of a lower and of an upper bound on the return.

    The two are equal if every path ends within the enumeration limits. The result is None if a path
    has reward noise or an unbounded remainder.

    Args:
      mdp: The MDP.
      policy: Maps (state, time, accumulated return) to the action probabilities.
    """
    all_outcomes = [
        [outcome for row in actions.values() for outcome in row] for actions in mdp.outcomes
    ]
    active_states = find_reward_reaching_states(all_outcomes)
    paths = {(0, Fraction(0)): Fraction(1)}
    finished = defaultdict(Fraction)
    for time in range((mdp.horizon or MAX_STEPS) + 1):
        for state, accumulated in list(paths):
            if state not in active_states or time == mdp.horizon:
                finished[accumulated] += paths.pop((state, accumulated))
        if not paths or (not mdp.horizon and (len(paths) > MAX_PATHS or time == MAX_STEPS)):
            break
        next_paths = defaultdict(Fraction)
        for (state, accumulated), mass in paths.items():
            for outcome in mdp.mix_actions(state, policy(state, time, accumulated)):
                if outcome.noise_variance:
                    return None
                total = accumulated + mdp.discount**time * outcome.reward
                next_paths[outcome.next_state, total] += mass * outcome.probability
        paths = next_paths
    if paths and (
        mdp.discount == 1 or any(outcome.noise_variance for row in all_outcomes for outcome in row)
    ):
        return None
    rewards = [0, *(outcome.reward for state in active_states for outcome in all_outcomes[state])]
    weight = mdp.discount**time / (1 - mdp.discount) if paths else 0
    bounds = []
    for reward in (min(rewards), max(rewards)):
        unfinished = [(total + weight * reward, mass) for (_, total), mass in paths.items()]
        bounds.append(sorted([*finished.items(), *unfinished]))
    return bounds


def optimize_utility(mdp, utility):
    """Return the atoms of the policy that maximizes E utility(return), given all of its history.

    The MDP must have a horizon, and no reward noise.
    """

    def search(state, time, accumulated):
        if time == mdp.horizon:
            return [(accumulated, Fraction(1))]
        options = [
            [
                (value, outcome.probability * mass)
                for outcome in row
                for value, mass in search(
                    outcome.next_state, time + 1, accumulated + mdp.discount**time * outcome.reward
                )
            ]
            for row in mdp.outcomes[state].values()
        ]
        return max(options, key=lambda atoms: sum(mass * utility(value) for value, mass in atoms))

    return sorted(search(0, 0, Fraction(0)))


def compute_quantile(atoms, tail):
    totals = itertools.accumulate(mass for _, mass in atoms)
    return next(value for (value, _), total in zip(atoms, totals, strict=True) if total >= tail)


def compute_cvar(atoms, tail):
    quantile = compute_quantile(atoms, tail)
    return quantile - sum(mass * max(quantile - value, 0) for value, mass in atoms) / tail


def to_decimal(number):
    return Decimal(number.numerator) / Decimal(number.denominator)


def compute_entropic(atoms, aversion):
    with decimal.localcontext(HIGH_PRECISION):
        aversion = Decimal(aversion)
        worst = atoms[0][0]
        total = sum(
            to_decimal(mass) * (aversion * to_decimal(worst - value)).exp() for value, mass in atoms
        )
        return worst - Fraction(total.ln() / aversion)


def compute_evar(atoms, tail):
    """Return EVaR, by a golden-section search over log β."""

    def compute_objective(log_aversion):
        aversion = math.exp(log_aversion)
        return compute_entropic(atoms, aversion) + Fraction(math.log(tail)) / Fraction(aversion)

    low = -80.0
    high = 100.0
    best = high - (high - low) * (math.sqrt(5) - 1) / 2
    value = compute_objective(best)
    for _ in range(48):
        candidate = best + 0.382 * max(low - best, high - best, key=abs)
        candidate_value = compute_objective(candidate)
        if (candidate_value, -candidate) > (value, -best):
            rejected = best
            best = candidate
            value = candidate_value
        else:
            rejected = candidate
        if rejected < best:
            low = rejected
        else:
            high = rejected
    return max(value, atoms[0][0])


def compute_total_entropic(chain, aversion):
    """Return the entropic risk of an undiscounted return that ends, which may be −∞."""
    states = find_reward_reaching_states(chain)
    with decimal.localcontext(HIGH_PRECISION):
        aversion = Decimal(aversion)
        weights = [defaultdict(Decimal) for _ in chain]
        exits = [Decimal(0)] * len(chain)
        for state in states:
            for probability, next_state, reward, noise_variance in chain[state]:
                exponent = aversion * (
                    aversion * to_decimal(noise_variance) / 2 - to_decimal(reward)
                )
                weight = to_decimal(probability) * exponent.exp()
                weights[state][next_state] += weight
                if next_state not in states:
                    exits[state] += weight
        solution = solve_linear(weights, exits, states)
        if solution is None:
            return -math.inf
        risk = -solution.get(0, Decimal(1)).ln() / aversion
        return Fraction(risk) if risk.is_finite() else None
