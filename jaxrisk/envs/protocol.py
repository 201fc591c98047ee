"""The `Problem` protocol, through which learners sample an environment, and its data types."""

from typing import Any, NamedTuple, Protocol, Self, TypeAlias

import jax
from jaxtyping import Array, ArrayLike, Float

from jaxrisk.core.errors import InputError
from jaxrisk.core.types import EnvNoise, EnvState

_REQUIRED_MEMBERS = ("step", "observe", "action_mask")
_FORWARDED_MEMBERS = frozenset(
    {"discount", "average", "fixed_start", "horizon", "features", "noise"}
    | {"actions", "network", "feature_layout", "time_limit", "held_out", "cost_names"}
    | {"sessions", "convert_action"}
)


class Outcome(NamedTuple):
    """The result of `Problem.step`.

    Attributes:
      next_state: The state after the step, with the pytree structure, shapes and dtypes of the
        state before it.
      reward: The reward of the step, a floating-point scalar.
      terminal: A boolean scalar, true if the episode ends with this reward.
    """

    next_state: EnvState
    reward: Array
    terminal: Array


class CostOutcome(NamedTuple):
    """The result of `Problem.step` for a problem with `cost_names`.

    Attributes:
      next_state: As in `Outcome`.
      reward: As in `Outcome`.
      terminal: As in `Outcome`.
      costs: The step's floating-point scalar for every name in `cost_names`.
    """

    next_state: EnvState
    reward: Array
    terminal: Array
    costs: dict[str, Array]


AnyOutcome: TypeAlias = Outcome | CostOutcome


class Transition(NamedTuple):
    """One step of experience, as a critic receives it.

    The shapes below are those of a single step. In a trajectory, every field has an additional
    leading time axis.

    Attributes:
      state: The observation before the step: a scalar state index, or a feature vector.
      action: The action that the policy sampled.
      reward: The scalar reward.
      discount: The scalar weight of the value of `next_state`: the problem's discount, or 0 if the
        episode terminated.
      next_state: The observation after the step.
      ends_episode: Whether the following transition begins a new episode, after a termination or a
        truncation. Eligibility traces must not cross this boundary.
      shift_weight: The fraction of a constant shift of the return that is applied to this reward.
        The discounted sum of these weights over an episode is 1.
      costs: The scalar costs by name, or None if the problem has none.
    """

    state: Array
    action: Array
    reward: Array
    discount: Array
    next_state: Array
    ends_episode: ArrayLike = False
    shift_weight: ArrayLike = 0.0
    costs: dict[str, Array] | None = None


class Features(NamedTuple):
    """Linear features of a problem with discrete states, which learners use instead of tables.

    Attributes:
      policy: A feature vector for every state-action pair, shape [states, actions, parameters]. An
        action's logit is the inner product of its vector with the policy's parameters.
      critic: A feature vector for every state, shape [states, weights], or None for a tabular
        critic.
    """

    policy: Float[ArrayLike, "states actions parameters"]
    critic: Float[ArrayLike, "states weights"] | None = None


class Problem(Protocol):
    """A sequential decision problem that learners can sample.

    An implementation must be a pytree, because it is passed to jitted functions, and its methods
    must be pure and traceable. `step`, `observe` and `remaining` take a single state, and the
    library applies `jax.vmap` to them. `reset` and `noise` return batches.

    `step` takes no random key. `noise` samples the randomness of many steps at once and `step`
    receives one entry of it, so that several rollouts can use common random numbers and the inner
    loop runs no random number generator.

    A problem with cost signals also has `cost_names`, a tuple of lower-case identifiers, and its
    `step` returns a `CostOutcome`.

    To define a problem by functions of a random key, use `jaxrisk.simulator` instead.
    """

    @property
    def discount(self) -> float:
        """The discount factor γ, in [0, 1]. It is 1 under the average-reward criterion."""

    @property
    def action_mask(self) -> Any:
        """A boolean array of shape [states, actions] that marks the available actions, or None.

        An array declares that observations are state indices, and every row must mark at least one
        action. None declares that observations are feature vectors. The problem must then also
        have an `actions` attribute, which is a `Choices` or a `Box`.
        """

    @property
    def average(self) -> bool:
        """Whether the criterion is the long-run per-step reward rather than the return."""

    @property
    def features(self) -> Features | None:
        """The default linear features of discrete states, or None to learn tables.

        It is None if observations are feature vectors.
        """

    @property
    def fixed_start(self) -> bool:
        """Whether `reset` always returns the same state. False is always safe."""

    @property
    def horizon(self) -> int | None:
        """The maximum number of steps in an episode, or None if there is no maximum.

        `step` must enforce it, by setting `Outcome.terminal` at the last step.
        """

    def remaining(self, state: EnvState) -> ArrayLike:
        """Estimate the return from `state` as a fraction of the return from an initial state.

        Learners use the estimate to distribute a constant shift of the return over the rewards of
        an episode. It must be exactly 1 in initial states, and may be approximate elsewhere.

        Args:
          state: A single state.

        Returns:
          A scalar in [0, 1]. A problem without a horizon can return the constant 1.0.
        """

    def with_discount(self, discount: float) -> Self:
        """Return a copy of this problem with another discount factor.

        Args:
          discount: The new discount factor, in [0, 1].
        """

    def reset(self, key: Array, count: int) -> EnvState:
        """Sample independent initial states.

        Args:
          key: A random key.
          count: The number of states, a static integer.

        Returns:
          A pytree of states whose leaves have a leading axis of length `count`.
        """

    def noise(self, key: Array, count: int) -> EnvNoise:
        """Sample the randomness of independent steps, which may not depend on states or actions.

        Args:
          key: A random key.
          count: The number of steps, a static integer.

        Returns:
          A pytree whose leaves have a leading axis of length `count`. For example,
          `jax.random.split(key, count)` gives every step a key.
        """

    def step(self, state: EnvState, action: Array, noise: EnvNoise) -> AnyOutcome:
        """Apply one action.

        Args:
          state: A single state.
          action: A scalar action index if `action_mask` is an array. Otherwise the policy's output,
            of shape `actions.shape`, which `actions.convert_action` maps into the action space.
          noise: One entry, along the leading axis, of the result of `noise`.

        Returns:
          The next state, the reward, whether the episode ended, and any costs.
        """

    def observe(self, state: EnvState) -> Array:
        """Return the observation that policies and critics receive.

        Args:
          state: A single state.

        Returns:
          A uint32 scalar that indexes the rows of `action_mask`, or, if `action_mask` is None, a
          floating-point vector of a fixed length.
        """


class ProblemWrapper:
    """The base class of a problem that extends the state of another problem.

    A subclass's state must hold the inner problem's state in a field named `state`. Members that
    do not depend on the state are forwarded to `problem` unless the subclass defines them.
    """

    problem: Any

    def __getattr__(self, name: str) -> Any:
        if name in _FORWARDED_MEMBERS:
            return getattr(self.problem, name)
        raise AttributeError(name)

    def remaining(self, state: EnvState) -> ArrayLike:
        return self.problem.remaining(state.state)


def check_is_problem(problem: object) -> None:
    """Raise `InputError` if `problem` is a `Model` or lacks the basic members of `Problem`."""
    if hasattr(problem, "labels") and hasattr(problem, "problem"):
        raise InputError(
            "problem must implement jaxrisk.Problem; got a Model, which pairs a problem with its "
            "labels. Pass model.problem"
        )
    missing = [name for name in _REQUIRED_MEMBERS if not hasattr(problem, name)]
    if missing:
        raise InputError(
            getattr(problem, "not_a_problem_reason", None)
            or f"problem must implement jaxrisk.Problem; got {type(problem).__name__}, which lacks "
            f"{', '.join(missing)}. Create one with jaxrisk.simulator, from_gymnasium, "
            "from_outcomes, from_arrays or load"
        )


def check_has_return(problem: Problem) -> None:
    """Raise `InputError` if `problem` has the average-reward criterion, and so has no return."""
    if problem.average:
        raise InputError(
            "tail risk measures apply to the return, which a problem with average=True does not "
            "have; give a discount or a horizon"
        )


def get_cost_names(problem: Problem) -> tuple[str, ...]:
    """Return the names of the cost signals of `problem`."""
    return getattr(problem, "cost_names", ())


def get_costs(outcome: AnyOutcome) -> dict[str, Array] | None:
    """Return the costs of a step by name, or None if its problem has none."""
    return outcome.costs if isinstance(outcome, CostOutcome) else None


def has_discrete_observations(problem: Problem) -> bool:
    """Return whether observations are state indices rather than feature vectors."""
    return problem.action_mask is not None


def get_observation_size(problem: Problem) -> int:
    """Return the number of elements in one observation, without running the problem."""

    def observe_initial_state() -> Array:
        return jax.vmap(problem.observe)(problem.reset(jax.random.key(0), 1))

    return jax.eval_shape(observe_initial_state).size


def describe_quantity(problem: Problem) -> str:
    """Return the name of the random variable whose statistics are reported for `problem`."""
    return "long-run per-step reward" if problem.average else "return"
