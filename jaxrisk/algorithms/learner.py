"""The interface through which training, sweeps and solvers run any learning algorithm."""

import abc
import inspect
import math
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import jax
import numpy as np
from jaxtyping import Array

from jaxrisk.core.errors import InputError
from jaxrisk.core.moments import Moments
from jaxrisk.core.settings import validate_settings
from jaxrisk.core.types import ArrayTree, Numeric, Params
from jaxrisk.envs.host import is_on_host
from jaxrisk.envs.protocol import (
    Problem,
    check_has_return,
    get_cost_names,
    get_observation_size,
    has_discrete_observations,
)
from jaxrisk.objectives import Objective, Statistics
from jaxrisk.policies.gibbs import Gibbs
from jaxrisk.policies.protocol import ParametricPolicy
from jaxrisk.policies.spec import PolicySpec

TABLE_STEP_SECONDS = 2e-8
SIMULATOR_STEP_SECONDS = 3e-7
PARAMETER_SECONDS = 3e-10
"""Rough CPU times of a transition in training, and the addition for each weight of a network."""

LearnerState: TypeAlias = Any
"""A learner's state between iterations: a pytree of arrays with an attribute `params`."""


class Info(NamedTuple):
    """The scalars that one iteration reports. A run's history holds an array of each.

    Attributes:
      mean: The learner's estimate of the mean of the return.
      variance: Its estimate of the variance of the return.
      multiplier: The sum of the Lagrange multipliers after the iteration, or 0 if there are none.
    """

    mean: Array
    variance: Array
    multiplier: Array


class ThresholdParams(NamedTuple):
    """The part of a learned policy that normalizes the accumulated return.

    Attributes:
      threshold: The value ν that the accumulated return is compared with.
      spread: The unit of their difference, about one standard deviation of the return.
    """

    threshold: Numeric
    spread: Numeric


class RunSummary(NamedTuple):
    """The results of runs. Every array has a leading axis over runs.

    Attributes:
      params: The learned policy parameters.
      threshold_params: The policy's threshold and its unit, or None if the policy does not observe
        the accumulated return.
      statistics: The learner's own estimates for that policy.
      multiplier: The Lagrange multipliers, or their sum.
      diverged: Whether the run produced a NaN or an infinity.
    """

    params: Params
    threshold_params: ThresholdParams | None
    statistics: Statistics
    multiplier: Numeric
    diverged: Numeric


class Learner(abc.ABC):
    """Base class of learning algorithms.

    A subclass is a `pytree_dataclass` with the fields `risk` and `policy`. It implements `init`,
    `step` and `count_transitions`, and can then be passed to `train`, `sweep` and `solve`. Its
    other numeric fields are settings, which `configure` changes and sweeps vary. They are traced,
    so declare one that determines a shape with `static_field`. `init` and `step` run under `jit`
    and `vmap`, on the result of `on`.

    Attributes:
      risk: The objective.
      policy: The parametric policy to train.
      supports_tail_objectives: A class variable: whether the learner accepts an objective with
        `augments_state`, which any measure other than the mean and the variance requires.
      supports_costs: A class variable: whether it also accepts constraints on costs.
      supports_gymnasium: A class variable: whether it can step the result of `from_gymnasium`.
    """

    risk: Objective
    policy: ParametricPolicy
    supports_tail_objectives: ClassVar[bool] = False
    supports_costs: ClassVar[bool] = False
    supports_gymnasium: ClassVar[bool] = False

    @abc.abstractmethod
    def init(self, problem: Problem, key: Array, params: Params = None) -> LearnerState:
        """Return the state before the first iteration.

        Args:
          problem: The problem to learn on.
          key: The PRNG key from which all of the run's randomness derives.
          params: The initial policy parameters, or None to use the learner's default.
        """

    @abc.abstractmethod
    def step(self, problem: Problem, state: LearnerState) -> tuple[LearnerState, Info]:
        """Run one iteration, and return a state of the same structure, shapes and dtypes."""

    @abc.abstractmethod
    def count_transitions(self, iterations: int) -> int:
        """Count the transitions of `init` and `iterations` steps, as an affine function."""

    @property
    def model_free(self) -> bool:
        """Whether it uses only sampled transitions. Otherwise it runs in float64."""
        return True

    @property
    def average(self) -> bool:
        """Whether it is for the average-reward criterion rather than for the return."""
        return False

    def on(self, problem: Problem) -> Self:
        """Return a copy with the defaults that depend on `problem` resolved. It is idempotent."""
        return self

    def plan(self, problem: Problem, transitions: int) -> Self:
        """Return a copy with the defaults that depend on a run's budget resolved.

        `train`, `sweep` and `solve` call it on the result of `on`.

        Args:
          problem: The problem to learn on.
          transitions: The maximum number of transitions that a run may simulate.
        """
        return self

    def get_policy(
        self, problem: Problem, params: Params, threshold_params: ThresholdParams | None = None
    ) -> PolicySpec:
        """Return the policy with `params`, together with the problem as that policy observes it."""
        return PolicySpec(problem, self.policy, params)

    def remove_noise(self, params: Params) -> Params:
        """Return the parameters of the deterministic version of a policy, or None if it has none.

        `sweep` keeps that version if it is feasible and no worse on new episodes.
        """
        return None

    def summarize(self, state: LearnerState, history: Info) -> RunSummary:
        """Return the results of a batch of runs, from NumPy arrays with a leading run axis."""
        statistics = Moments(history.mean[:, -1], history.variance[:, -1])
        is_finite = np.isfinite(flatten_params(state.params)).all(axis=1)
        multiplier = history.multiplier[:, -1]
        if self.risk.augments_state:
            multiplier = multiplier[:, None]
        return RunSummary(state.params, None, statistics, multiplier, ~is_finite)

    def validate(self) -> Self:
        """Return a copy whose settings have their annotated types.

        Raises:
          InputError: If a setting is out of range. Traced values are not checked.
        """
        return validate_settings(self)

    def check(self, problem: Problem) -> None:
        """Raise InputError if this learner cannot run on `problem`. It reads only shapes."""
        self.risk.validate()
        if is_on_host(problem) and not self.supports_gymnasium:
            raise InputError("this algorithm cannot step a Gymnasium environment; use ppo")
        if self.risk.cost_constraints:
            self.risk.resolve_costs(get_cost_names(problem))
            if problem.average:
                raise InputError(
                    "with average=True, only solve's default algorithm constrains costs: their "
                    "means, on a known model. Otherwise give a discount or a horizon"
                )
            if not (self.supports_costs and self.model_free):
                raise InputError(
                    "this algorithm does not support these constraints on costs; use ppo, or solve "
                    "with the default algorithm"
                )
        if self.risk.augments_state:
            check_has_return(problem)
            if not self.supports_tail_objectives:
                raise InputError(
                    f"{type(self).__name__} supports only the mean and the variance, with one "
                    f"constraint, but the objective has {', '.join(self.risk.labels)}; use score, "
                    "or set supports_tail_objectives"
                )
        is_discrete = has_discrete_observations(problem)
        if is_discrete and not hasattr(self.policy, "compute_probabilities"):
            raise InputError(
                f"policy is a {type(self.policy).__name__}, which needs a simulator's features; "
                "for discrete states use Gibbs, or a policy with compute_probabilities"
            )
        if not is_discrete and isinstance(self.policy, Gibbs):
            raise InputError(
                "policy is Gibbs, which needs discrete states; for a simulator use NetworkPolicy"
            )

    def describe_params(self, problem: Problem) -> ArrayTree:
        """Return the policy parameters' pytree, with a `jax.ShapeDtypeStruct` for each array."""
        return jax.eval_shape(self.policy.init, self.get_policy(problem, None).problem)

    def count_params(self, problem: Problem) -> int:
        """Return the number of scalar policy parameters."""
        return sum(leaf.size for leaf in jax.tree.leaves(self.describe_params(problem)))

    def check_params(self, problem: Problem, params: Params) -> None:
        """Raise InputError unless `params` has the structure and shapes that the policy takes."""
        template = self.describe_params(problem)
        expected = jax.tree.map(np.shape, template)
        is_array = isinstance(template, jax.ShapeDtypeStruct)
        actual = np.shape(params) if is_array else jax.tree.map(np.shape, params)
        if actual != expected:
            raise InputError(f"params needs the shape {expected}; got {actual}")

    def estimate_run_bytes(self, problem: Problem) -> int:
        """Return an upper estimate of one run's memory, which sets how many run at once."""
        step_transitions = self.count_transitions(2) - self.count_transitions(1)
        # A rough allowance of 64 bytes (16 float32 values) per parameter and 128 per transition.
        state_bytes = 64 * (self.count_params(problem) + 2 * step_transitions)
        return state_bytes + self._estimate_activation_bytes(problem)

    def estimate_iteration_seconds(self, problem: Problem) -> float:
        """Estimate an iteration's time on one CPU core, which decides where runs are placed."""
        step_transitions = self.count_transitions(2) - self.count_transitions(1)
        if has_discrete_observations(problem):
            return step_transitions * TABLE_STEP_SECONDS
        network_seconds = PARAMETER_SECONDS * self.count_params(problem)
        return step_transitions * (SIMULATOR_STEP_SECONDS + network_seconds)

    def count_parallel_rollouts(self, problem: Problem) -> int:
        """Return how many rollouts one run simulates at once, which share an accelerator."""
        return 1

    def count_interleaved_runs(self, problem: Problem) -> int:
        """Return how many runs a CPU core should train together."""
        return 1

    def _estimate_activation_bytes(self, problem: Problem) -> int:
        """Return the memory of the states and network activations in a simulator's rollouts."""
        observed_problem = self.get_policy(problem, None).problem
        if has_discrete_observations(observed_problem):
            return 0
        step_transitions = self.count_transitions(2) - self.count_transitions(1)
        # √parameters approximates the width of a hidden layer. 16 bytes is a rough allowance for
        # each activation.
        width = get_observation_size(observed_problem) + math.isqrt(self.count_params(problem))
        return 16 * step_transitions * width


def check_is_learner(value: object) -> None:
    """Raise InputError unless `value` is a `Learner` with an objective and a policy."""
    if isinstance(value, Learner):
        if not jax.tree_util.is_tree_node(type(value)):
            raise InputError(f"decorate {type(value).__name__} with jaxrisk.pytree_dataclass")
        if not isinstance(risk := getattr(value, "risk", None), Objective):
            raise InputError(f"a learner's field risk must be an Objective; got {risk!r}")
        if not hasattr(value, "policy"):
            raise InputError(f"{type(value).__name__} needs a field policy, such as Gibbs()")
        return
    is_factory = inspect.isfunction(value) or inspect.isclass(value)
    hint = f"; call it, as in {getattr(value, '__name__', '')}()" if is_factory else ""
    raise InputError(f"algorithm must be a Learner; got {type(value).__name__}{hint}")


def count_iterations(learner: Learner, transitions: int) -> int:
    """Return the number of iterations that fit in a budget of `transitions`."""
    first_cost = learner.count_transitions(1)
    return 1 + (transitions - first_cost) // (learner.count_transitions(2) - first_cost)


def flatten_params(params: Params) -> np.ndarray:
    """Concatenate a pytree of arrays [runs, ...] into one array [runs, parameters]."""
    leaves = [np.reshape(leaf, (len(leaf), -1)) for leaf in jax.tree.leaves(params)]
    return leaves[0] if len(leaves) == 1 else np.concatenate(leaves, axis=1)


def unflatten_params(template: ArrayTree, vector: np.ndarray) -> Params:
    """Invert `flatten_params` for one run. Entries beyond the size of `template` are ignored."""
    leaves, structure = jax.tree.flatten(template)
    chunks = np.split(vector, np.cumsum([leaf.size for leaf in leaves]))
    return jax.tree.unflatten(
        structure,
        [chunk.reshape(leaf.shape) for chunk, leaf in zip(chunks[:-1], leaves, strict=True)],
    )
