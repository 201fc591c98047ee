"""The middle timescale: the update of the policy parameters θ."""

from typing import Annotated, Literal, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from annotated_types import Ge, Gt, Lt
from jaxtyping import Array, ArrayLike

from jaxrisk.backends.barrier import materialize
from jaxrisk.core.errors import InputError, wrap_user_errors
from jaxrisk.core.ranges import Finite, Fraction, NonNegative, Positive
from jaxrisk.core.schedules import Schedule
from jaxrisk.core.struct import pytree_dataclass, static_field
from jaxrisk.core.types import ArrayTree, Params

ADAM_MOMENTUM = 0.5
"""The decay rate of Adam's first moment, `b1` in Optax."""
DEFAULT_MEMORY = 0.965
DEFAULT_REACH_GROWTH = 0.035


class ActorState(NamedTuple):
    """The state of an `Actor`.

    Attributes:
      params: The current iterate θ, which is the one that is simulated.
      average: The weighted average of the iterates, which is the result of training.
      initial_params: The first iterate.
      optimizer_state: The state of the Optax transformation.
      center: The origin that `Actor.lower` and `Actor.upper` are relative to. For a network it is
        the random initialization. None means 0.
      update_counts: If only the visited rows of a table are updated, the number of updates of each,
        shape [states, 1]. A row's average is over its own updates. Otherwise None.
    """

    params: Params
    average: Params
    initial_params: Params
    optimizer_state: optax.OptState
    center: Params = None
    update_counts: Array | None = None


@pytree_dataclass
class Actor:
    """Projected gradient ascent: θ ← clip(θ + b · gradient, lower, upper).

    This is equation (2) of Prashanth and Ghavamzadeh (2016). An `Algorithm` takes the settings
    that are None from its estimator's `suggest_settings`. Otherwise `memory` is 0.965,
    `reach_growth` is 0.035, `time_scale` is 1, and there is no `decay`.

    Attributes:
      step: The step size b.
      optimizer: "sgd" uses the gradient unchanged. "adam" rescales each entry, so that b is in
        units of logits whatever the scale of the rewards. "novograd" rescales all entries by one
        factor, which preserves a natural or Newton direction. Any Optax optimizer that needs only
        gradients, such as `optax.adam(0.01)`, is also accepted. It replaces `step` and `memory`.
      memory: The decay rate of the mean squared gradient in "adam" and "novograd". A low rate
        tracks a gradient that shrinks as the policy becomes deterministic; a high one suits rare
        actions.
      lower: The lower bound of each parameter.
      upper: The upper bound of each parameter.
      reach: At iteration n, each parameter stays within `reach` + `reach_growth` · n of its initial
        value. This keeps a softmax from saturating on the first good action that it finds.
      reach_growth: See `reach`.
      average: Approximately the final fraction of the run over which θ is averaged: iteration n has
        weight n^(1 / average − 1). At 0 the result is the last iterate.
      initial: The initial value of every parameter.
      spread: The standard deviation of Gaussian noise added to the initial parameters.
      decay: With "adam" or "novograd", a step also moves θ toward its initial value by b · `decay`
        times their difference. An action then becomes rare only while the evidence against it is
        strong, so a perturbation can still try it.
      decay_iterations: The number of iterations over which `decay` falls linearly to 0.
      time_scale: Iteration n takes the step size of iteration n / `time_scale`. Logits that only
        one state's samples inform need large steps for longer than shared weights do.
    """

    step: Schedule = Schedule(0.5, exponent=0.75, delay=30.0)
    optimizer: Literal["adam", "novograd", "sgd"] | optax.GradientTransformation = static_field(
        default="adam"
    )
    memory: Annotated[float, Ge(0), Lt(1)] | None = None
    lower: Finite = -10.0
    upper: Finite = 10.0
    reach: Annotated[float, Gt(0)] = 1.0
    reach_growth: NonNegative | None = None
    average: Fraction = 0.3
    initial: Finite = 0.0
    spread: NonNegative = 0.0
    decay: NonNegative | None = None
    decay_iterations: Positive = 300.0
    time_scale: Positive | None = None

    @property
    def unused_fields(self) -> tuple[str, ...]:
        """The fields that an Optax optimizer overrides, which therefore are not settings."""
        return (
            ()
            if isinstance(self.optimizer, str)
            else ("step", "memory", "decay", "decay_iterations", "time_scale")
        )

    def init(self, params: Params, center: Params = None) -> ActorState:
        """Return the state at `params`, any pytree of arrays. See `ActorState` for `center`."""
        return ActorState(params, params, params, self._build_optimizer().init(params), center)

    def update(self, state: ActorState, gradient: Params, iteration: ArrayLike) -> ActorState:
        """Take one projected ascent step.

        Args:
          state: The current state.
          gradient: The direction of ascent, with the structure and shapes of `state.params`.
          iteration: The number of completed iterations, a scalar.

        Returns:
          The next state.
        """
        chex.assert_trees_all_equal_shapes(gradient, state.params)
        step_size: ArrayLike = 1.0
        if isinstance(self.optimizer, str):
            time_scale = 1.0 if self.time_scale is None else self.time_scale
            step_size = self.step(iteration / time_scale)
        else:
            gradient = optax.tree.scale(-1, gradient)  # An Optax optimizer minimizes.
        with wrap_user_errors("actor.optimizer, which receives only gradients and parameters,"):
            direction, optimizer_state = self._build_optimizer().update(
                gradient, state.optimizer_state, state.params
            )
        if self.decay is not None and self.optimizer in ("adam", "novograd"):
            decay = self.decay * jnp.maximum(1 - iteration / self.decay_iterations, 0)
            displacement = optax.tree.sub(state.params, state.initial_params)
            direction = optax.tree.add_scale(direction, -decay, displacement)
        params = optax.tree.add_scale(state.params, step_size, direction)
        reach_growth = DEFAULT_REACH_GROWTH if self.reach_growth is None else self.reach_growth
        reach = self.reach + reach_growth * iteration
        params = _clip_around(params, state.initial_params, -reach, reach)
        params = self._project(params, state.center)
        if state.update_counts is not None:
            iteration = state.update_counts
            state = state._replace(update_counts=state.update_counts + 1)
        average = self.update_average(state.average, params, iteration)
        return state._replace(params=params, average=average, optimizer_state=optimizer_state)

    def sample_initial_params(self, defaults: Params, key: Array) -> Params:
        """Return the policy's `defaults`, offset by `initial` and by Gaussian noise."""
        noise = optax.tree.random_like(key, defaults)
        offsets = jax.tree.map(lambda leaf: self.initial + self.spread * leaf, noise)
        return self._project(optax.tree.add(defaults, offsets), None)

    def update_average(
        self, average: ArrayTree, value: ArrayTree, iteration: ArrayLike
    ) -> ArrayTree:
        """Return the running `average` after adding `value` with this iteration's weight."""
        return optax.incremental_update(value, average, 1 / (1 + self.average * iteration))

    def is_update_finite(self, gradient: Params) -> Array:
        """Return whether `update` would stay finite. Adaptive optimizers square the gradient."""
        flat = materialize(jax.tree.map(jnp.ravel, gradient))  # XLA is slow along a short axis.
        return jnp.isfinite(optax.tree.norm(flat, ord=1 if self.optimizer == "sgd" else 2))

    def check_bounds(self) -> None:
        """Raise InputError unless `lower` is below `upper`."""
        if self.lower >= self.upper:
            raise InputError(
                f"actor.lower ({self.lower:g}) must be below actor.upper ({self.upper:g})"
            )

    def _build_optimizer(self) -> optax.GradientTransformation:
        if not isinstance(self.optimizer, str):
            return self.optimizer
        if self.optimizer == "sgd":
            return optax.identity()
        memory = DEFAULT_MEMORY if self.memory is None else self.memory
        # The gradient in a rarely visited state is tiny but informative, so epsilon must not mask
        # it. Adding epsilon under the root keeps the update differentiable at a gradient of 0.
        epsilons = {"eps": 0.0, "eps_root": float(jnp.finfo(jnp.result_type(float)).tiny)}
        if self.optimizer == "novograd":
            # A NovoGrad step has norm 1. Rescale it to Adam's, which is about 1 per parameter.
            rescale = optax.stateless_with_tree_map(lambda update, _: update * update.size**0.5)
            return optax.chain(optax.scale_by_novograd(0.0, memory, **epsilons), rescale)
        return optax.scale_by_adam(ADAM_MOMENTUM, memory, **epsilons)

    def _project(self, params: Params, center: Params) -> Params:
        if center is None:
            return jax.tree.map(lambda leaf: jnp.clip(leaf, self.lower, self.upper), params)
        return _clip_around(params, center, self.lower, self.upper)


def _clip_around(params: Params, center: Params, lower: ArrayLike, upper: ArrayLike) -> Params:
    return jax.tree.map(
        lambda leaf, origin: jnp.clip(leaf, origin + lower, origin + upper), params, center
    )
