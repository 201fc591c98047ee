"""A tabular score-function estimator that also steps from previously visited states."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxrisk import rollout
from jaxrisk.backends.indexing import INDEX_DTYPE
from jaxrisk.backends.random import sample_uint32
from jaxrisk.backends.rows import AllRows
from jaxrisk.core.errors import InputError
from jaxrisk.core.struct import pytree_dataclass
from jaxrisk.core.types import EnvState, Params
from jaxrisk.critics.protocol import ValueCritic
from jaxrisk.envs.horizon import KnownModel
from jaxrisk.envs.protocol import Problem, Transition, has_discrete_observations
from jaxrisk.estimators.base import check_policy_type
from jaxrisk.estimators.factorized import ExtraTransitions, FactorizedEstimator, concatenate_trees
from jaxrisk.estimators.on_policy import OnPolicyState
from jaxrisk.policies.gibbs import Gibbs
from jaxrisk.policies.protocol import ParametricPolicy
from jaxrisk.rollout import Trajectory


class _VisitedStates(NamedTuple):
    mask: Bool[Array, " states"]
    """Whether each observation has been visited."""
    env_states: EnvState | None
    """One environment state per visited observation. None for a known model, which needs none."""


@pytree_dataclass
class ProbingEstimator(FactorizedEstimator):
    """A tabular score-function estimator whose extra transitions are probes.

    Every rollout is followed by `rollout_length` probes (rounded down to even). A probe is a single
    step from a previously visited state. Half of the probes are on-policy, and half take a
    uniformly random action.

    The policy must be `Gibbs`.

    Attributes:
      decay: The λ of generalized advantage estimation. Always None, since a probe is a single step.
      compatible: Always None, since the mean errors are already a table of advantages.
    """

    decay: None = None
    compatible: None = None

    target_iterations = 4000  # Probes make a short rollout's estimate precise enough.

    def check_problem(self, problem: Problem, parameter_count: int) -> None:
        """Also raise `InputError` unless the observations are discrete."""
        super().check_problem(problem, parameter_count)
        if not has_discrete_observations(problem):
            raise InputError(
                "probing requires a problem with discrete observations, such as a tabular model, "
                "but this problem's observations are feature vectors; use the algorithm score"
            )

    def count_transitions(self, iteration_count: int) -> int:
        """Count the transitions of the rollouts and of the probes."""
        probe_count = 2 * self._probe_state_count * iteration_count
        return super().count_transitions(iteration_count) + probe_count

    def init(
        self,
        problem: Problem,
        policy: ParametricPolicy,
        critic: ValueCritic,
        params: Params,
        key: Array,
    ) -> OnPolicyState:
        """Create the state for a `Gibbs` policy; see `Estimator.init`."""
        check_policy_type(policy, Gibbs, type(self).__name__)
        return super().init(problem, policy, critic, params, key)

    @property
    def _probe_state_count(self) -> int:
        """The number of states sampled per iteration. Two probes start from each state."""
        return self.step_count // 2

    def _init_exploration(self, problem: Problem) -> _VisitedStates:
        state_count = len(problem.action_mask)
        env_states = None
        if not isinstance(problem, KnownModel):
            env_states = problem.reset(jax.random.key(0), state_count)
        return _VisitedStates(jnp.zeros(state_count, bool), env_states)

    def _explore(
        self,
        problem: Problem,
        policy: Gibbs,
        params: Params,
        state: OnPolicyState,
        trajectory: Trajectory,
        key: Array,
    ) -> tuple[_VisitedStates, ExtraTransitions]:
        """Probe the visited states, to which those of `trajectory` and of the probes are added."""
        mask, env_states = state.accumulators.exploration
        observations = trajectory.transitions.state
        mask = mask.at[observations].set(True, mode="promise_in_bounds")
        env_states = _store_env_states(env_states, observations, trajectory.env_states)

        next_env_states, probes = self._sample_probes(
            problem, policy, params, _VisitedStates(mask, env_states), key, state.return_offset
        )

        is_new = (probes.discount > 0) & ~mask[probes.next_state]
        # An out-of-range index drops the write.
        new_observations = jnp.where(is_new, probes.next_state, len(mask))
        mask = mask.at[new_observations].set(True, mode="drop")
        env_states = _store_env_states(env_states, new_observations, next_env_states)
        on_policy_weights = jnp.ones(self._probe_state_count)
        extra = ExtraTransitions(probes, on_policy_weights, AllRows(len(mask)))
        return _VisitedStates(mask, env_states), extra

    def _sample_probes(
        self,
        problem: Problem,
        policy: Gibbs,
        params: Array,
        visited: _VisitedStates,
        key: Array,
        return_offset: Array,
    ) -> tuple[EnvState, Transition]:
        """Sample visited states uniformly; take an on-policy and a uniform action from each."""
        state_key, on_policy_key, uniform_key = jax.random.split(key, 3)
        random_integers = sample_uint32(state_key, self._probe_state_count)
        ranks = random_integers % visited.mask.sum(dtype=INDEX_DTYPE)
        visited_observations = jnp.flatnonzero(visited.mask, size=len(visited.mask))
        observations = visited_observations.astype(INDEX_DTYPE)[ranks]
        env_states = observations
        if visited.env_states is not None:
            env_states = jax.tree.map(lambda leaf: leaf[observations], visited.env_states)

        uniform_params = policy.init(problem)
        on_policy_probes = rollout.sample_transitions(
            problem, policy, params, env_states, on_policy_key, return_offset
        )
        uniform_probes = rollout.sample_transitions(
            problem, policy, uniform_params, env_states, uniform_key, return_offset
        )
        return concatenate_trees(on_policy_probes, uniform_probes)


def _store_env_states(
    stored_states: EnvState | None, observations: Array, env_states: EnvState
) -> EnvState | None:
    """Write `env_states` to the rows `observations` of `stored_states`, unless that is None."""
    if stored_states is None:
        return None
    # Select one source index per row. Otherwise the leaves of a row could come from different
    # states with the same observation. The index −1 marks a row that is not written.
    row_count = len(jax.tree.leaves(stored_states)[0])
    source_indices = (
        jnp.full(row_count, -1).at[observations].max(jnp.arange(len(observations)), mode="drop")
    )
    return jax.tree.map(
        lambda old, new: jnp.where(source_indices >= 0, new[source_indices].T, old.T).T,
        stored_states,
        env_states,
    )
