"""Times one library's exact solution or policy evaluation of a Garnet problem.

    python -m baselines.exact LIBRARY solve|evaluate STATES DISCOUNT

"evaluate" uses the policy that always takes action 0. The output is JSON with the seconds of the
first call and of the fastest call, and a bound on the error of the values. Each `prepare_` function
does the untimed setup, and returns a function that computes the state values.
"""

import json
import sys
import time
import warnings

import numpy as np
from scipy import sparse

import jaxrisk
from jaxrisk.planning.modified_policy_iteration import approximate_optimum
from jaxrisk.planning.outcome_table import OutcomeTable

TOLERANCE = 1e-8
MAX_CALLS = 4


def build_matrices(mdp):
    """Return the sparse transition matrix [pairs, states] and the mean rewards [pairs]."""
    pair_count = mdp.action_mask.size
    shape = pair_count, len(mdp.action_mask)
    transitions = sparse.csr_matrix((mdp.probability, (mdp.pair, mdp.next_state)), shape)
    return transitions, np.bincount(mdp.pair, mdp.probability * mdp.reward, pair_count)


def build_quantecon_model(mdp):
    """Return `mdp` as a QuantEcon `DiscreteDP` over its available state-action pairs."""
    from quantecon.markov import DiscreteDP

    transitions, rewards = build_matrices(mdp)
    pairs = np.flatnonzero(mdp.action_mask)
    states, actions = np.divmod(pairs, mdp.action_mask.shape[1])
    return DiscreteDP(rewards[pairs], transitions[pairs], mdp.discount, states, actions)


def prepare_jaxrisk(mdp, task):
    policy = np.zeros(mdp.action_mask.shape)
    policy[:, 0] = 1
    if task == "evaluate":
        return lambda: jaxrisk.evaluate(mdp, policy, by_state=True).mean
    return lambda: approximate_optimum(OutcomeTable.from_mdp(mdp), mdp.discount).values


def prepare_quantecon(mdp, task):
    model = build_quantecon_model(mdp)
    policy = np.zeros(len(mdp.action_mask), int)
    if task == "evaluate":
        return lambda: model.evaluate_policy(policy)
    return lambda: model.solve("modified_policy_iteration", epsilon=TOLERANCE).v


def prepare_pymdptoolbox(mdp, task):
    from mdptoolbox.mdp import PolicyIteration, PolicyIterationModified

    state_count, action_count = mdp.action_mask.shape
    transitions, rewards = build_matrices(mdp)
    transitions_by_action = [transitions[action::action_count] for action in range(action_count)]
    model = transitions_by_action, rewards.reshape(state_count, -1), mdp.discount

    def compute_values():
        if task == "evaluate":
            solver = PolicyIteration(*model, policy0=np.zeros(state_count, int), max_iter=1)
        else:
            solver = PolicyIterationModified(*model, epsilon=TOLERANCE, max_iter=20)
        solver.run()
        return np.array(solver.V)

    return compute_values


def prepare_mdpax(mdp, task):
    import jax
    import jax.numpy as jnp
    from mdpax.core.problem import Problem
    from mdpax.solvers.value_iteration import ValueIteration

    jax.config.update("jax_enable_x64", True)
    state_count, action_count = mdp.action_mask.shape
    shape = state_count, action_count, -1
    probability = jnp.asarray(mdp.probability).reshape(shape)
    next_state = jnp.asarray(mdp.next_state.astype(np.int32)).reshape(shape)
    reward = jnp.asarray(mdp.reward).reshape(shape)

    class TabularProblem(Problem):
        name = "table"

        def _construct_state_space(self):
            return jnp.arange(state_count)

        def _construct_action_space(self):
            # With one action, value iteration evaluates the policy that always takes it.
            return jnp.arange(action_count if task == "solve" else 1)

        def _construct_random_event_space(self):
            return jnp.arange(probability.shape[-1])

        def state_to_index(self, state):
            return state[0]

        def random_event_probability(self, state, action, event):
            return probability[state[0], action[0], event[0]]

        def transition(self, state, action, event):
            index = state[0], action[0], event[0]
            return next_state[index][None], reward[index]

    solver = ValueIteration(
        TabularProblem(), gamma=mdp.discount, epsilon=TOLERANCE, verbose=0, max_batch_size=2**17
    )
    initial_values = solver.values

    def compute_values():
        solver.values = initial_values
        return np.asarray(solver.solve(100_000).values)

    return compute_values


LIBRARIES = {
    "jaxrisk": prepare_jaxrisk,
    "QuantEcon": prepare_quantecon,
    "pymdptoolbox": prepare_pymdptoolbox,
    "MDPax": prepare_mdpax,
}


def compute_error_bound(mdp, task, values):
    """Bound the error of `values` from the span of their Bellman residual.

    The bound ignores a constant offset. Some libraries stop when only that remains, and it is cheap
    to correct.
    """
    transitions, rewards = build_matrices(mdp)
    action_values = (rewards + mdp.discount * transitions @ values).reshape(mdp.action_mask.shape)
    backup = action_values.max(axis=1) if task == "solve" else action_values[:, 0]
    return np.ptp(backup - values) / 2 / (1 - mdp.discount)


def main(library, task, states, discount):
    warnings.simplefilter("ignore")
    mdp = jaxrisk.load("garnet", states=int(states), outcomes=4, discount=float(discount)).problem
    compute_values = LIBRARIES[library](mdp, task)
    durations = []
    for call_index in range(MAX_CALLS):
        start_time = time.perf_counter()
        values = compute_values()
        durations.append(time.perf_counter() - start_time)
        # Slow calls are not repeated. The first may include compilation, so it gets longer.
        max_seconds = 15 if call_index == 0 else 5
        if durations[-1] > max_seconds:
            break
    error = compute_error_bound(mdp, task, values)
    print(json.dumps({"first": durations[0], "fastest": min(durations), "error": error}))


if __name__ == "__main__":
    main(*sys.argv[1:])
