"""A policy that the user wrote as a function."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jaxrisk.core.errors import InputError, wrap_user_errors
from jaxrisk.core.struct import callable_pytree_dataclass, static_field
from jaxrisk.core.tracing import check_repeatable
from jaxrisk.core.types import EnvState
from jaxrisk.envs.history import HistoryEnv
from jaxrisk.envs.model import Model
from jaxrisk.policies.trained import TrainedPolicy

KEYWORDS = "time", "earned"


@callable_pytree_dataclass
class FunctionPolicy(TrainedPolicy):
    """A traceable function `policy(state, key, time=0, earned=0.0)` that returns an action.

    Attributes:
      function: The function.
      keywords: Those of `time` and `earned` that it takes.
    """

    function: Callable[..., Any] = static_field()
    keywords: tuple[str, ...] = static_field()

    suffix = ".npz"

    @classmethod
    def from_callable(cls, function: Callable[..., Any]) -> Self:
        """Wrap `function`, which may omit either keyword.

        Raises:
          InputError: If it has another signature.
        """
        signature = inspect.signature(function)
        names = [
            name
            for name, parameter in list(signature.parameters.items())[2:]
            # A keyword-only parameter with a default, as `functools.partial` makes, is the user's.
            if name in KEYWORDS
            or parameter.kind is not parameter.KEYWORD_ONLY
            or parameter.default is parameter.empty
        ]
        keywords = tuple(names) if set(names) <= set(KEYWORDS) else KEYWORDS
        try:
            signature.bind(None, None, **dict.fromkeys(keywords))
        except TypeError:
            raise InputError(
                "a policy function must have the parameters (state, key, time=0, earned=0.0), of "
                f"which the last two are optional; got {signature}"
            ) from None
        # A new object is traced again, so that a change in a global variable takes effect.
        return cls(functools.partial(function), keywords)

    def __call__(
        self, state: EnvState, key: Array, time: ArrayLike = 0, earned: ArrayLike = 0.0
    ) -> Array:
        values = {"time": time, "earned": earned}
        with wrap_user_errors("the policy"):
            action = self.function(state, key, **{name: values[name] for name in self.keywords})
            return jnp.asarray(action)

    def check_compatible(self, model: Model) -> None:
        """Raise InputError if the function fails on a state of `model`, or has hidden state."""
        env = HistoryEnv(model.problem)

        def select_action(key: Array) -> Array:
            state = jax.tree.map(lambda leaf: leaf[0], env.reset(key, 1))
            return self(env.get_policy_state(state), key, state.time, state.earned)

        check_repeatable("the policy", select_action)

    def _write_file(self, path: Path) -> None:
        raise InputError("a policy function cannot be saved; keep its source code instead")

    def __repr__(self) -> str:
        return f"FunctionPolicy({self.function!r})"
