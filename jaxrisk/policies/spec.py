"""The description of a policy that a learner returns for evaluation."""

from typing import NamedTuple

from jaxrisk.core.types import Params
from jaxrisk.envs.protocol import Problem
from jaxrisk.policies.protocol import ParametricPolicy


class PolicySpec(NamedTuple):
    """A parametric policy, its parameters, and the problem whose observations it acts on.

    A `Learner` returns one to say which policy a run has produced. Sweeps and solvers simulate it,
    or convert it to a `TrainedPolicy`. It is a pytree that is passed to `jax.jit`, so every field
    must be a pytree too.

    Attributes:
      problem: The problem that was trained on, or a wrapper that extends its observations, for
        example with the accumulated return. Its rewards are the ones that are evaluated, so a
        wrapper must not reshape them.
      policy: The family of policies π(a|s; θ), such as `Gibbs` or `NetworkPolicy`. With
        discrete observations, conversion and exact evaluation also call its method
        `compute_probabilities(params, problem)`, which returns shape [states, actions].
      params: θ of one run, with the structure that `policy.init(problem)` returns.
    """

    problem: Problem
    policy: ParametricPolicy
    params: Params
