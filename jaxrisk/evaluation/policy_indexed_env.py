"""A wrapper through which rollouts simulate a `LookupPolicy` as a Gibbs (softmax) policy."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrisk.backends.indexing import INDEX_DTYPE
from jaxrisk.backends.random import count_thresholds_below, quantize_probability
from jaxrisk.core.struct import pytree_dataclass
from jaxrisk.core.types import Numeric
from jaxrisk.envs.history import HistoryEnv, HistoryState
from jaxrisk.envs.protocol import Problem
from jaxrisk.policies.adaptive import AdaptivePolicy
from jaxrisk.policies.gibbs import Gibbs
from jaxrisk.policies.lookup import LookupPolicy
from jaxrisk.policies.spec import PolicySpec


@pytree_dataclass
class PolicyIndexedEnv(HistoryEnv):
    """A problem whose observation is the index of the row of probabilities that a policy uses.

    Attributes:
      policy: The policy whose rows are observed.
    """

    policy: LookupPolicy

    @property
    def action_mask(self) -> Numeric:
        return self.policy.probabilities > 0

    def observe(self, state: HistoryState) -> Array:
        arguments = self.get_policy_state(state), state.time, state.earned
        policy = jax.tree.map(jnp.asarray, self.policy)  # A tracer cannot index a NumPy array.
        if isinstance(policy, AdaptivePolicy):
            # `for_episode` would run a random generator at every step.
            thresholds = quantize_probability(policy.mixture_weights.cumsum()[:-1])
            component = count_thresholds_below(thresholds, state.episode_seed)
            row_index = policy.get_component_row_index(component, *arguments)
        else:
            row_index = policy.get_row_index(*arguments)
        return row_index.astype(INDEX_DTYPE)


def build_lookup_policy_spec(problem: Problem, policy: LookupPolicy) -> PolicySpec:
    """Return a Gibbs policy on a wrapped problem that acts as `policy` does on `problem`."""
    with np.errstate(divide="ignore"):
        logits = np.log(policy.probabilities)
    return PolicySpec(PolicyIndexedEnv(problem, policy), Gibbs(), logits)
