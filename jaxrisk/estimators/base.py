"""The interface between the training loop and a gradient estimator."""

import abc
from typing import Any, ClassVar, NamedTuple, TypeAlias

import jax
from jaxtyping import Array, ArrayLike

from jaxrisk.core.errors import InputError
from jaxrisk.core.moments import Moments
from jaxrisk.core.schedules import Schedule
from jaxrisk.core.struct import pytree_dataclass, static_field
from jaxrisk.core.types import ArrayTree, EstimatorState, Params
from jaxrisk.envs.protocol import Problem
from jaxrisk.objectives import Objective
from jaxrisk.policies.protocol import ParametricPolicy
from jaxrisk.rollout import DEFAULT_ROLLOUT_LENGTH, RolloutLength

AnyCritic: TypeAlias = Any
"""An instance of one of the estimator's `critic_types`, which may include `NoneType`."""


class Estimate(NamedTuple):
    """The result of `Estimator.estimate`.

    Attributes:
      moments: The mean and the variance of the return from the start distribution, as scalars.
      jacobian: The gradients of the mean and of the variance, with the pytree structure and shapes
        of the policy's parameters.
      auxiliary: Any further data that the estimator's `direction` needs.
    """

    moments: Moments
    jacobian: Moments
    auxiliary: ArrayTree = None


def ascent(risk: Objective, price: Array, moments: Moments, jacobian: Moments) -> Params:
    """Compute the gradient of the Lagrangian by the chain rule through the moments.

    The Lagrangian is the objective minus `price` times the constrained measure.

    Args:
      risk: The objective and its constraint.
      price: The Lagrange multiplier, a scalar.
      moments: The mean and the variance, as scalars.
      jacobian: Their gradients: two pytrees of arrays with the same structure and shapes.

    Returns:
      The gradient, with the structure and shapes of `jacobian.mean`.
    """
    coefficients = jax.grad(Objective.compute_lagrangian, argnums=2)(risk, price, moments)

    def combine_gradients(*gradients: Array) -> ArrayLike:
        return sum(
            coefficient * gradient
            for coefficient, gradient in zip(coefficients, gradients, strict=True)
        )

    return jax.tree.map(combine_gradients, *jacobian)


class Estimator(abc.ABC):
    """The base class of gradient estimators.

    An estimator estimates the mean and the variance of the return and their gradients in the
    policy's parameters θ. It also trains the critic, whose weights belong to the estimator's state.
    Only `direction` sees the objective, so one estimator serves every objective of the moments.

    Before training, the loop calls `on`, `check_problem` and `init`. In every iteration it calls
    `estimate` and then `direction`, and passes the direction to the actor.

    A subclass sets `critic_types`, and implements `init`, `estimate`, `count_transitions` and
    `estimate_run_bytes`. It must be a frozen dataclass that is registered as a pytree, for example
    with `jaxrisk.pytree_dataclass`; its fields become the settings `gradient.*`.
    `init`, `estimate` and `direction` run under `jit`, `vmap` and `scan`, so they must be pure, and
    must preserve the structure, shapes and dtypes of the state. θ may be any pytree of arrays.

    Attributes:
      critic_types: The critic classes that the estimator accepts; `(type(None),)` if it uses none.
      default_hidden_layers: The number of hidden layers of the default policy on a simulator.
      average: Whether the moments are those of the long-run per-step reward instead of the return.
      model_free: Whether the estimator only samples the problem and does not read its model.
      has_variance_gradient: Whether `jacobian.variance` estimates the gradient of the variance. If
        False it is a surrogate, which is valid for a variance constraint but not in an objective.
      interleaves_runs: Whether, on a CPU, several runs on a tabular problem share one inner loop.
    """

    critic_types: ClassVar[tuple[type, ...]]
    default_hidden_layers: ClassVar[int] = 1
    average: ClassVar[bool] = False
    model_free: ClassVar[bool] = True
    has_variance_gradient: ClassVar[bool] = True
    interleaves_runs: ClassVar[bool] = False

    @property
    def parallel_rollout_count(self) -> int:
        """The number of rollouts that one iteration of one run simulates in parallel."""
        return 1

    @property
    def fast_schedules(self) -> dict[str, Schedule]:
        """The estimator's step-size schedules that must be on a faster timescale than the actor's.

        The keys are the names of the settings, such as "gradient.step".
        """
        return {}

    def on(
        self, problem: Problem, policy: ParametricPolicy, critic: AnyCritic
    ) -> tuple["Estimator", AnyCritic]:
        """Resolve the defaults that depend on the problem. Repeating the call has no effect.

        Args:
          problem: The problem to train on.
          policy: The parametric policy.
          critic: The algorithm's critic, or None.

        Returns:
          The estimator and the critic to train with.
        """
        return self, None if critic is None else critic.on(problem)

    def suggest_settings(
        self, problem: Problem, policy: ParametricPolicy, critic: AnyCritic
    ) -> dict[str, float]:
        """Return the values that suit this estimator for an `Algorithm`'s settings that are None.

        Args:
          problem: The problem to train on.
          policy: The parametric policy.
          critic: The critic that `on` returned.

        Returns:
          The values by name, such as "actor.memory".
        """
        return {}

    def accepts_lazy_table(
        self, problem: Problem, policy: ParametricPolicy, critic: AnyCritic
    ) -> bool:
        """Return whether the loop should pass θ to `estimate` as a table with rows on demand.

        The estimate's `auxiliary` then selects the visited rows. Its Jacobian has only those, and
        the actor updates only those, so an iteration's cost does not grow with the table.

        Args:
          problem: The problem to train on.
          policy: The parametric policy.
          critic: The critic that `on` returned.
        """
        return False

    def check_problem(self, problem: Problem, parameter_count: int) -> None:
        """Check that the estimator supports the problem.

        This may run under `jit`, so it must read only shapes and static fields.

        Args:
          problem: The problem to train on.
          parameter_count: The total number of scalars in θ.

        Raises:
          InputError: If the estimator does not support the problem. The base class checks that
            `problem.average` equals `average`.
        """
        if problem.average and not self.average:
            raise InputError(
                "this algorithm optimizes the return, but the problem has average=True; "
                "set a discount or a horizon instead, or use the algorithm rs-ac"
            )
        if self.average and not problem.average:
            raise InputError(
                "this algorithm optimizes the average reward, but the problem has average=False; "
                "set average=True (problem.average in a config), or use the algorithm score"
            )

    @abc.abstractmethod
    def count_transitions(self, iteration_count: int) -> int:
        """Count the transitions that a run consumes from its budget.

        Args:
          iteration_count: The number of calls of `estimate`. The result must be affine in it.

        Returns:
          The number of transitions that `init` and those calls simulate.
        """

    @abc.abstractmethod
    def estimate_run_bytes(self, pair_count: int, parameter_count: int) -> int:
        """Estimate the memory of one run, which determines how many runs are batched.

        Args:
          pair_count: The number of state-action pairs; 0 for a simulator.
          parameter_count: The total number of scalars in θ.

        Returns:
          A conservative number of bytes.
        """

    @abc.abstractmethod
    def init(
        self,
        problem: Problem,
        policy: ParametricPolicy,
        critic: AnyCritic,
        params: Params,
        key: Array,
    ) -> EstimatorState:
        """Create the estimator's state.

        Args:
          problem: The problem to train on.
          policy: The parametric policy.
          critic: The critic that `on` returned.
          params: The initial θ.
          key: A PRNG key.

        Returns:
          The pytree to pass to the first call of `estimate` as `carried`.

        Raises:
          InputError: If the estimator does not support `policy`.
        """

    @abc.abstractmethod
    def estimate(
        self,
        problem: Problem,
        policy: ParametricPolicy,
        critic: AnyCritic,
        params: Params,
        carried: EstimatorState,
        key: Array,
        iteration: ArrayLike,
    ) -> tuple[EstimatorState, Estimate]:
        """Simulate one iteration, update the critic, and estimate the moments and their Jacobian.

        Args:
          problem: The problem to train on.
          policy: The parametric policy.
          critic: The critic that `on` returned.
          params: The current θ.
          carried: The estimator's state, from `init` or from the previous iteration.
          key: This iteration's PRNG key.
          iteration: The zero-based iteration index, at which schedules are evaluated.

        Returns:
          The updated state, and the estimate for `params`.
        """

    def direction(
        self,
        carried: EstimatorState,
        estimate: Estimate,
        risk: Objective,
        price: Array,
        iteration: ArrayLike,
    ) -> tuple[EstimatorState, Params]:
        """Compute the actor's ascent direction; by default, the gradient of the Lagrangian.

        A subclass overrides this method to precondition the gradient, as in a Newton method.

        Args:
          carried: The state that `estimate` returned.
          estimate: The estimate that `estimate` returned.
          risk: The objective and its constraint.
          price: The Lagrange multiplier, a scalar.
          iteration: The zero-based iteration index.

        Returns:
          The updated state, and the direction, with the structure and shapes of θ.
        """
        return carried, ascent(risk, price, estimate.moments, estimate.jacobian)


@pytree_dataclass
class RolloutEstimator(Estimator):
    """An estimator that simulates rollouts of a length that can follow from the run's budget.

    Attributes:
      rollout_length: The number of transitions per rollout, during which θ is fixed. If None,
        `Algorithm.plan` chooses it, and it is otherwise 1,024.
      target_iterations: A class variable: `plan` lengthens the rollouts of a run that would
        otherwise have many more iterations than this.
    """

    rollout_length: RolloutLength | None = static_field(default=None)

    target_iterations: ClassVar[int] = 1500

    @property
    def step_count(self) -> int:
        """The number of transitions per rollout."""
        return self.rollout_length or DEFAULT_ROLLOUT_LENGTH


def check_policy_type(policy: ParametricPolicy, expected_type: type, component_name: str) -> None:
    """Raise `InputError` unless `policy` has the type that the component requires."""
    if not isinstance(policy, expected_type):
        raise InputError(
            f"{component_name} requires policy to be a {expected_type.__name__}; got "
            f"{type(policy).__name__}. Use an algorithm that supports any policy, such as score "
            "or spsa"
        )
