"""The base classes of the quantities that an objective can optimize or constrain."""

import abc
import dataclasses
import threading
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias

from jaxrisk.core.errors import InputError
from jaxrisk.core.ranges import Finite
from jaxrisk.core.types import Numeric
from jaxrisk.measures.distribution import Distribution

if TYPE_CHECKING:
    from jaxrisk.core.moments import Moments

Anchor: TypeAlias = Any
"""The statistics that a measure's utility depends on: any pytree of arrays, or None."""

RESERVED_SETTING_NAMES = frozenset(
    [
        "margin",
        "scale",
        "maximize",
        "minimize",
        "objective",
        "model",
        "algorithm",
        "seeds",
        "transitions",
        "seed",
        "progress",
        "against",
        "points",
        "initial_policy",
        "policies",
        "policy_class",
    ]
)
"""These already have a meaning as an objective's setting, or as a keyword of a solver."""

_REGISTRATION_LOCK = threading.Lock()


class BaseMeasure:
    """A scalar function of the return distribution.

    A subclass with parameters is a frozen dataclass, whose fields are its settings. It is
    registered as a pytree when it is first instantiated.

    Attributes:
      name: The key in results. By default it is the class name in lower case.
      sign: 1 if higher values are better, and −1 if lower values are.
      power: The measure has the units of the reward raised to this power.
    """

    name: ClassVar[str]
    sign: ClassVar[int] = 1
    power: ClassVar[int] = 1

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__.lower())

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        with _REGISTRATION_LOCK:
            _register_pytree(cls)
        return super().__new__(cls)

    @classmethod
    def list_fields(cls) -> tuple[dataclasses.Field[Any], ...]:
        """Return the dataclass fields, which are the measure's settings.

        Raises:
          InputError: If a field's name is reserved, or looks like a bound such as `max_x`.
        """
        fields: tuple[dataclasses.Field[Any], ...] = (
            dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
        )
        for field in fields:
            if field.name in RESERVED_SETTING_NAMES or field.name.startswith(("min_", "max_")):
                raise InputError(
                    f"the field name '{field.name}' of {cls.__name__} is reserved; rename it"
                )
        return fields

    @classmethod
    def is_built_in(cls) -> bool:
        """Return whether this class is part of jaxrisk."""
        return cls.__module__.startswith("jaxrisk.")

    def validate(self) -> Self:
        """Return `self` after checking its settings. Arrays and tracers are not checked.

        Raises:
          InputError: If a setting is missing, out of range, or not a dataclass field.
        """
        from jaxrisk.core.settings import list_settings, validate_value

        fields = self.list_fields()
        if extra_names := vars(self).keys() - {field.name for field in fields}:
            raise InputError(
                f"{type(self).__name__} must hold {', '.join(sorted(extra_names))} in dataclass "
                "fields, or JAX would drop them; decorate it with jaxrisk.pytree_dataclass"
            )
        for field in fields:
            if getattr(self, field.name) is None and field.default is not None:
                raise InputError(f"the measure '{self.name}' needs the setting {field.name}")
        for setting in list_settings(self):
            if isinstance(setting.value, int | float):
                validate_value(setting.name, setting.annotation, setting.value)
        return self


class MomentMeasure(BaseMeasure, abc.ABC):
    """A differentiable function of the return's mean and variance, such as the Sharpe ratio.

    Learners optimize it by the chain rule through the two moments.
    """

    @abc.abstractmethod
    def compute_from_moments(self, moments: "Moments") -> Numeric:
        """Return the measure of `moments`, elementwise over any batch shape."""

    def report(self, moments: "Moments") -> dict[str, Numeric]:
        """Return the values, by name, that results show in addition to the two moments."""
        return {self.name: self.compute_from_moments(moments)}


class Measure(BaseMeasure, abc.ABC):
    """A risk measure of the form E u(G, anchor), where G is the return.

    The anchor holds the statistics of the distribution that the utility u depends on, such as a
    quantile. E u is the value that is reported and constrained. u should also be an influence
    function: to first order, a change in the distribution changes the measure by the change in E u
    at a fixed anchor. Learners and dynamic programs use u as their reward, and it gives the
    standard error of a sample estimate.

    Subclasses implement `utility`, and `anchor` if they need one, for NumPy and JAX arrays alike.

    Attributes:
      bound_range: The annotation that a constraint's bound on this measure must satisfy.
    """

    bound_range: ClassVar[Any] = Finite

    def anchor(self, returns: Distribution) -> Anchor:
        """Return the statistics of one unbatched distribution that `utility` needs."""
        return None

    @abc.abstractmethod
    def utility(self, value: Numeric, anchor: Anchor) -> Numeric:
        """Return u(value, anchor), elementwise over the array of returns `value`."""

    def __call__(self, returns: Distribution | Numeric) -> Numeric:
        """Evaluate the measure.

        Args:
          returns: A distribution whose arrays have shape [..., atoms], or an array or a list of
            equally likely returns, shape [..., samples].

        Returns:
          The measure, shape [...], in the array type and precision of `returns`.

        Raises:
          InputError: If a setting of the measure is missing or out of range, or there is no sample.
        """
        import jax

        self.validate()
        if not isinstance(returns, Distribution):
            returns = Distribution.from_samples(returns)
        xp = returns.xp
        returns = Distribution(*xp.broadcast_arrays(*map(xp.asarray, returns)))
        if returns.values.ndim <= 1:
            return self._evaluate_unbatched(returns)
        if isinstance(returns.values, jax.Array):
            return jax.vmap(self.__call__)(returns)
        return xp.stack([self(Distribution(*row)) for row in zip(*returns, strict=True)])

    def _evaluate_unbatched(self, returns: Distribution) -> Numeric:
        return returns.compute_expectation(self.utility(returns.values, self.anchor(returns)))


def _register_pytree(cls: type) -> None:
    from jax import tree_util

    from jaxrisk.core.struct import register_pytree

    if not tree_util.is_tree_node(cls):
        register_pytree(cls, None if dataclasses.is_dataclass(cls) else [])
