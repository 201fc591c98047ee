"""Problems with constraints on costs or with published optima, and independent answers to them."""

from typing import NamedTuple

import jax
import numpy as np
from scipy import sparse
from scipy.optimize import linprog

import jaxrisk

LQ_OPTIMA = {0.5: -5.44803, 1.0: -3.63627}
"""The best mean for a bound on the expected effort, by the Riccati recursion with a multiplier."""
BETTING_OPTIMA = [
    ({"max_variance": 25}, 7.871),
    ({"max_variance": 100}, 14.987),
    ({"max_variance": 400}, 25.977),
    ({"min_cvar": 1, "tail": 0.2}, 29.4603),
    ({"min_cvar": 2, "tail": 0.2}, 25.5092),
]


class CostCase(NamedTuple):
    """A table, and the bounds on its expected costs by name."""

    problem: jaxrisk.TabularMDP
    bounds: dict

    def solve_directly(self):
        """Return SciPy's result for the undecomposed program over occupancy measures."""
        mdp = jaxrisk.Model.from_problem(self.problem).mdp
        state_count, action_count = mdp.action_mask.shape
        pairs = np.arange(mdp.action_mask.size)
        outflow = sparse.csr_array((np.ones(len(pairs)), (pairs // action_count, pairs)))
        inflow = sparse.csr_array((mdp.probability, (mdp.next_state, mdp.pair)), outflow.shape)
        start = np.bincount(mdp.start_state, mdp.start_probability, state_count)
        horizon = self.problem.horizon or 1
        delay = sparse.eye_array(horizon, k=-1 if self.problem.horizon else 0)
        flow = sparse.kron(sparse.eye_array(horizon), outflow)
        flow = sparse.csr_array(flow - mdp.discount * sparse.kron(delay, inflow))
        supply = np.pad(start, (0, (horizon - 1) * state_count))
        if mdp.average:  # The chain must have one recurrent class.
            flow = sparse.vstack([flow, np.ones((1, len(pairs)))])
            supply = np.append(0 * supply, 1)
        elif mdp.terminal is not None:
            is_active = np.tile(~mdp.terminal, horizon)
            flow, supply = flow[is_active], supply[is_active]

        def expect(values):
            return np.tile(np.bincount(mdp.pair, mdp.probability * values, len(pairs)), horizon)

        return linprog(
            -expect(mdp.reward),
            A_ub=[expect(mdp.costs[name]) for name in self.bounds],
            b_ub=list(self.bounds.values()),
            A_eq=flow,
            b_eq=supply,
            bounds=[
                (0, None if allowed else 0) for allowed in np.tile(mdp.action_mask.ravel(), horizon)
            ],
            options={"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10},
        )


def sample_cost_case(seed, state_count, criterion="discounted", tightness=(0.45, 1.1)):
    """Return a random table with one to three costs, which tend to rise with the reward.

    Args:
      criterion: "discounted", "horizon", "total" or "average".
      tightness: The range of a bound, relative to the cost of the risk-neutral optimum.
    """
    rng = np.random.default_rng(seed)
    shape = state_count, int(rng.integers(2, 5)), 3
    state, action, _ = np.indices(shape)
    next_state = rng.integers(state_count, size=shape)
    if criterion == "total":  # The additional state is terminal.
        next_state[..., 0] = np.where(rng.random(shape[:2]) < 0.5, state_count, state[..., 0] + 1)
    if criterion == "average":  # Every policy then visits state 0.
        next_state[..., 0] = 0
    reward = rng.random((*shape[:2], 1)) + 0.3 * rng.normal(size=shape)
    costs = {
        name: (reward.mean(axis=-1, keepdims=True).clip(0) + rng.random((*shape[:2], 1))) ** 2
        * rng.exponential(size=shape)
        * 10.0 ** rng.integers(-2, 3)
        for name in ("fuel", "noise", "wear")[: 1 + seed % 3]
    }
    probability = rng.dirichlet(np.ones(3), shape[:2])
    discount = float(rng.choice([0.8, 0.9, 0.95])) if criterion == "discounted" else 1.0
    problem = jaxrisk.from_outcomes(
        state, action, next_state, probability, reward, discount=discount, costs=costs
    )
    if criterion == "horizon":
        problem = jaxrisk.with_horizon(problem, 8)
    if criterion == "average":
        problem = jaxrisk.with_average_reward(problem)
    neutral_costs = jaxrisk.solve(problem).costs
    bounds = {name: neutral_costs[name]["mean"].value * rng.uniform(*tightness) for name in costs}
    return CostCase(problem, bounds)


def make_lq_problem():
    """Return x′ = x + u + w for ten steps from 1, with the reward −x′² and the cost u²."""

    def step(position, force, key):
        position = position + force[0] + 0.5 * jax.random.normal(key)
        return position, -(position**2), False, {"effort": force[0] ** 2}

    return jaxrisk.simulator(lambda key: 1.0, step, actions=jaxrisk.Box([-3.0], [3.0]), horizon=10)


def make_betting_game():
    """Return PRISM's betting game: nine bets of 0 to 5, from a wealth of 5, capped at 100."""
    rows = [
        (wealth, bet, min(wealth + gain * bet, 100), probability)
        for wealth in range(101)
        for bet in range(min(wealth, 5) + 1)
        for gain, probability in ((1, 0.7), (10, 0.05), (-1, 0.25))
    ]
    wealth, bet, next_wealth, probability = np.transpose(rows)
    mdp = jaxrisk.from_outcomes(
        wealth, bet, next_wealth, probability, next_wealth - wealth, discount=1, start=5
    )
    return jaxrisk.with_horizon(mdp, 9)
