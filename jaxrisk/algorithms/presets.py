"""Presets: the built-in algorithms as combinations of components. See docs/algorithms.md."""

import dataclasses
import math
from typing import Any, TypeVar

from jaxrisk.algorithms.actor import Actor
from jaxrisk.algorithms.batched.pathwise import Pathwise
from jaxrisk.algorithms.batched.ppo import PPO
from jaxrisk.algorithms.multiplier import GeometricMultiplier
from jaxrisk.algorithms.primal_dual import Algorithm
from jaxrisk.algorithms.quantile_tracker import QuantileTracker
from jaxrisk.core.errors import build_unknown_name_error
from jaxrisk.core.schedules import Schedule
from jaxrisk.core.settings import configure
from jaxrisk.critics.average import AverageCritic
from jaxrisk.critics.compatible import CompatibleCritic
from jaxrisk.critics.default import TD_STEP, DefaultCritic
from jaxrisk.critics.running import RunningMoments
from jaxrisk.critics.variance import VarianceCritic
from jaxrisk.estimators.actor_critic import AverageRewardEstimator
from jaxrisk.estimators.exact import ExactCompatibleEstimator, ExactEstimator
from jaxrisk.estimators.exploring import ExploringEstimator
from jaxrisk.estimators.monte_carlo import MonteCarloEstimator
from jaxrisk.estimators.mvpi import MVPIEstimator
from jaxrisk.estimators.newton import NewtonEstimator
from jaxrisk.estimators.perturbation import Perturbation
from jaxrisk.estimators.probing import ProbingEstimator
from jaxrisk.estimators.score import ScoreFunctionEstimator
from jaxrisk.objectives import TailGoal, VarianceLimit
from jaxrisk.objectives.costs import COST_KEYWORDS, flatten_cost_bounds
from jaxrisk.objectives.parse import add_cost_bounds

L = TypeVar("L", Algorithm, PPO, Pathwise)

# The step sizes and other numeric settings in this module are empirical defaults.

# A gradient from one rollout is noisy, so the on-policy methods take many small steps.
_ON_POLICY_ACTOR = Actor(Schedule(0.15, exponent=0.75, delay=300.0), average=0.15)
_CVAR_DEFAULTS: dict[str, Any] = {"risk": TailGoal(), "threshold": QuantileTracker()}


def spsa(max_variance: float = math.inf, **components: Any) -> Algorithm:
    """Variance-constrained actor-critic with SPSA gradients (RS-SPSA-G).

    Args:
      max_variance: The bound on the variance. Infinity means no constraint.
      **components: Replacements for fields of `Algorithm`, such as `risk` or `policy`, or
        `max_cost` as for `solve`.

    Returns:
      The algorithm, for `train`, `sweep` or `solve`.

    Raises:
      InputError: If `max_variance` is negative, or a keyword is not a field of `Algorithm`.
    """
    return _build_algorithm(
        max_variance,
        components,
        gradient=Perturbation(),
        critic=VarianceCritic(step=Schedule(0.15, exponent=0.7, delay=20.0)),
        actor=Actor(reach=0.3, average=0.15),
    )


def sf(max_variance: float = math.inf, **components: Any) -> Algorithm:
    """Variance-constrained actor-critic with smoothed-functional gradients (RS-SF-G).

    Args:
      max_variance: The bound on the variance. Infinity means no constraint.
      **components: Replacements for fields of `Algorithm`, such as `risk` or `policy`, or
        `max_cost` as for `solve`.

    Returns:
      The algorithm, for `train`, `sweep` or `solve`.

    Raises:
      InputError: If `max_variance` is negative, or a keyword is not a field of `Algorithm`.
    """
    return spsa(max_variance, **{"gradient": Perturbation(distribution="gaussian")} | components)


def spsa_newton(max_variance: float = math.inf, **components: Any) -> Algorithm:
    """Second-order variant of spsa, for policies with few parameters (RS-SPSA-N).

    Args:
      max_variance: The bound on the variance. Infinity means no constraint.
      **components: Replacements for fields of `Algorithm`, such as `risk` or `policy`, or
        `max_cost` as for `solve`.

    Returns:
      The algorithm, for `train`, `sweep` or `solve`.

    Raises:
      InputError: If `max_variance` is negative, or a keyword is not a field of `Algorithm`.
    """
    actor = Actor(Schedule(0.3, exponent=0.75, delay=30.0), optimizer="novograd", average=0.15)
    return spsa(
        max_variance, **{"gradient": NewtonEstimator(size=1.1), "actor": actor} | components
    )


def sf_newton(max_variance: float = math.inf, **components: Any) -> Algorithm:
    """Second-order variant of sf, for policies with few parameters (RS-SF-N).

    Args:
      max_variance: The bound on the variance. Infinity means no constraint.
      **components: Replacements for fields of `Algorithm`, such as `risk` or `policy`, or
        `max_cost` as for `solve`.

    Returns:
      The algorithm, for `train`, `sweep` or `solve`.

    Raises:
      InputError: If `max_variance` is negative, or a keyword is not a field of `Algorithm`.
    """
    return spsa_newton(
        max_variance, **{"gradient": NewtonEstimator(distribution="gaussian")} | components
    )


def score(max_variance: float = math.inf, **components: Any) -> Algorithm:
    """Variance-constrained actor-critic with likelihood-ratio gradients.

    Args:
      max_variance: The bound on the variance. Infinity means no constraint.
      **components: Replacements for fields of `Algorithm`, such as `risk` or `policy`, or
        `max_cost` as for `solve`.

    Returns:
      The algorithm, for `train`, `sweep` or `solve`.

    Raises:
      InputError: If `max_variance` is negative, or a keyword is not a field of `Algorithm`.
    """
    return _build_algorithm(
        max_variance,
        components,
        gradient=ExploringEstimator(),
        critic=DefaultCritic(),
        actor=_ON_POLICY_ACTOR,
    )


def score_probing(max_variance: float = math.inf, **components: Any) -> Algorithm:
    """Tabular variant of score that also tries every action from previously visited states.

    Args:
      max_variance: The bound on the variance. Infinity means no constraint.
      **components: Replacements for fields of `Algorithm`, such as `risk` or `policy`, or
        `max_cost` as for `solve`.

    Returns:
      The algorithm, for `train`, `sweep` or `solve`.

    Raises:
      InputError: If `max_variance` is negative, or a keyword is not a field of `Algorithm`.
    """
    defaults = {
        "gradient": ProbingEstimator(),
        "critic": VarianceCritic(step=Schedule(0.25, exponent=0.7, delay=50.0), direct=True),
        "actor": Actor(Schedule(0.4, exponent=0.75, delay=200.0), reach_growth=0.06, average=0.15),
    }
    return score(max_variance, **defaults | components)


def rs_ac(max_variance: float = math.inf, **components: Any) -> Algorithm:
    """Average-reward actor-critic with a bound on the per-step reward's variance (RS-AC).

    Args:
      max_variance: The bound on the variance. Infinity means no constraint.
      **components: Replacements for fields of `Algorithm`, such as `risk` or `policy`.

    Returns:
      The algorithm, for `train`, `sweep` or `solve`.

    Raises:
      InputError: If `max_variance` is negative, or a keyword is not a field of `Algorithm`.
    """
    critic = AverageCritic(step=TD_STEP)
    return _build_algorithm(
        max_variance,
        components,
        gradient=AverageRewardEstimator(),
        critic=critic,
        actor=_ON_POLICY_ACTOR,
    )


def compatible_ac(
    max_variance: float = math.inf, average: bool = False, **components: Any
) -> Algorithm:
    """Actor-critic with a compatible TD(λ) critic, for the return or the average reward.

    Args:
      max_variance: The bound on the variance. Infinity means no constraint.
      average: Whether to optimize the long-run average reward instead of the return.
      **components: Replacements for fields of `Algorithm`, such as `risk` or `policy`, or
        `max_cost` as for `solve`.

    Returns:
      The algorithm, for `train`, `sweep` or `solve`.

    Raises:
      InputError: If `max_variance` is negative, or a keyword is not a field of `Algorithm`.
    """
    return _build_compatible(CompatibleCritic(trace=0.5), max_variance, average, components)


def natural_ac(
    max_variance: float = math.inf, average: bool = False, **components: Any
) -> Algorithm:
    """Natural actor-critic, for the return or the average reward.

    Args:
      max_variance: The bound on the variance. Infinity means no constraint.
      average: Whether to optimize the long-run average reward instead of the return.
      **components: Replacements for fields of `Algorithm`, such as `risk` or `policy`, or
        `max_cost` as for `solve`.

    Returns:
      The algorithm, for `train`, `sweep` or `solve`.

    Raises:
      InputError: If `max_variance` is negative, or a keyword is not a field of `Algorithm`.
    """
    actor = configure(_ON_POLICY_ACTOR, {"optimizer": "novograd", "step.scale": 0.01})
    return _build_compatible(
        CompatibleCritic(natural=True), max_variance, average, {"actor": actor} | components
    )


def exact(max_variance: float = math.inf, **components: Any) -> Algorithm:
    """Model-based gradient ascent with exact gradients of the mean and the variance.

    Args:
      max_variance: The bound on the variance. Infinity means no constraint.
      **components: Replacements for fields of `Algorithm`, such as `risk` or `policy`.

    Returns:
      The algorithm, for `train`, `sweep` or `solve`.

    Raises:
      InputError: If `max_variance` is negative, or a keyword is not a field of `Algorithm`.
    """
    step = Schedule(0.8, exponent=0.9, delay=100.0)
    actor = Actor(step, memory=0.8, lower=-13, upper=13, reach=math.inf, average=0.1)
    multiplier = GeometricMultiplier(Schedule(0.3, exponent=0.95, delay=200.0), band=0.03)
    return _build_algorithm(
        max_variance,
        components,
        gradient=ExactEstimator(),
        critic=None,
        actor=actor,
        multiplier=multiplier,
    )


def pifa(max_variance: float = math.inf, **components: Any) -> Algorithm:
    """Model-based policy iteration with compatible function approximation (Sutton et al. 2000).

    Args:
      max_variance: The bound on the variance. Infinity means no constraint.
      **components: Replacements for fields of `Algorithm`, such as `risk` or `policy`.

    Returns:
      The algorithm, for `train`, `sweep` or `solve`.

    Raises:
      InputError: If `max_variance` is negative, or a keyword is not a field of `Algorithm`.
    """
    return _build_algorithm(
        max_variance, components, gradient=ExactCompatibleEstimator(), critic=None
    )


def tamar(max_variance: float = math.inf, **components: Any) -> Algorithm:
    """Monte Carlo policy gradient for the mean and the variance (Tamar et al. 2012).

    Args:
      max_variance: The bound on the variance. Infinity means no constraint.
      **components: Replacements for fields of `Algorithm`, such as `risk` or `policy`, or
        `max_cost` as for `solve`.

    Returns:
      The algorithm, for `train`, `sweep` or `solve`.

    Raises:
      InputError: If `max_variance` is negative, or a keyword is not a field of `Algorithm`.
    """
    return _build_algorithm(
        max_variance,
        components,
        gradient=MonteCarloEstimator(),
        critic=RunningMoments(),
        actor=_ON_POLICY_ACTOR,
    )


def reinforce(max_variance: float = math.inf, **components: Any) -> Algorithm:
    """REINFORCE with the reward-to-go and no value function.

    Args:
      max_variance: The bound on the variance. Infinity means no constraint.
      **components: Replacements for fields of `Algorithm`, such as `risk` or `policy`, or
        `max_cost` as for `solve`.

    Returns:
      The algorithm, for `train`, `sweep` or `solve`.

    Raises:
      InputError: If `max_variance` is negative, or a keyword is not a field of `Algorithm`.
    """
    return tamar(max_variance, **{"gradient": MonteCarloEstimator(to_go=True)} | components)


def mvp(max_variance: float = math.inf, **components: Any) -> Algorithm:
    """Mean-variance policy gradient by block coordinate ascent (Xie et al. 2018).

    Args:
      max_variance: The bound on the variance. Infinity means no constraint.
      **components: Replacements for fields of `Algorithm`, such as `risk` or `policy`, or
        `max_cost` as for `solve`.

    Returns:
      The algorithm, for `train`, `sweep` or `solve`.

    Raises:
      InputError: If `max_variance` is negative, or a keyword is not a field of `Algorithm`.
    """
    return tamar(max_variance, **{"gradient": MonteCarloEstimator(mean_first=True)} | components)


def mvpi(max_variance: float = math.inf, **components: Any) -> Algorithm:
    """Mean-variance policy iteration, which penalizes the per-step variance (Zhang et al. 2021).

    Args:
      max_variance: The bound on the variance. Infinity means no constraint.
      **components: Replacements for fields of `Algorithm`, such as `risk` or `policy`, or
        `max_cost` as for `solve`.

    Returns:
      The algorithm, for `train`, `sweep` or `solve`.

    Raises:
      InputError: If `max_variance` is negative, or a keyword is not a field of `Algorithm`.
    """
    return score(max_variance, **{"gradient": MVPIEstimator()} | components)


def cvar_ac(max_variance: float = math.inf, **components: Any) -> Algorithm:
    """CVaR actor-critic: score, with the accumulated return in the state.

    Args:
      max_variance: The bound on the variance. Infinity means no constraint.
      **components: Replacements for fields of `Algorithm`, such as `risk` or `policy`, or
        `max_cost` as for `solve`.

    Returns:
      The algorithm, for `train`, `sweep` or `solve`.

    Raises:
      InputError: If `max_variance` is negative, or a keyword is not a field of `Algorithm`.
    """
    # The utility changes with the threshold, so the critic's step size must decay slowly.
    critic = DefaultCritic(step=dataclasses.replace(TD_STEP, delay=300.0))
    return score(max_variance, **_CVAR_DEFAULTS | {"critic": critic} | components)


def cvar_pg(max_variance: float = math.inf, **components: Any) -> Algorithm:
    """CVaR policy gradient: REINFORCE, with the accumulated return in the state.

    Args:
      max_variance: The bound on the variance. Infinity means no constraint.
      **components: Replacements for fields of `Algorithm`, such as `risk` or `policy`, or
        `max_cost` as for `solve`.

    Returns:
      The algorithm, for `train`, `sweep` or `solve`.

    Raises:
      InputError: If `max_variance` is negative, or a keyword is not a field of `Algorithm`.
    """
    return reinforce(max_variance, **_CVAR_DEFAULTS | components)


def ppo(max_variance: float = math.inf, **components: Any) -> PPO:
    """Proximal policy optimization in parallel environments, for any objective.

    Args:
      max_variance: The bound on the variance. Infinity means no constraint.
      **components: Values for fields of `PPO`, such as `risk`, `policy` or `env_count`, or
        `max_cost` and `max_cost_cvar` as for `solve`.

    Returns:
      The learner, for `train`, `sweep` or `solve`.

    Raises:
      InputError: If `max_variance` is negative, or a keyword is not a field of `PPO`.
    """
    return _build_learner(PPO, max_variance, components)


def pathwise(max_variance: float = math.inf, **components: Any) -> Pathwise:
    """Gradients through a differentiable simulator with continuous actions, for any objective.

    Args:
      max_variance: The bound on the variance. Infinity means no constraint.
      **components: Values for fields of `Pathwise`, such as `risk`, `policy` or `env_count`, or
        `max_cost` and `max_cost_cvar` as for `solve`.

    Returns:
      The learner, for `train`, `sweep` or `solve`.

    Raises:
      InputError: If `max_variance` is negative, or a keyword is not a field of `Pathwise`.
    """
    return _build_learner(Pathwise, max_variance, components)


def _build_algorithm(max_variance: float, overrides: dict[str, Any], **defaults: Any) -> Algorithm:
    return _build_learner(Algorithm, max_variance, defaults | overrides)


def _build_learner(cls: type[L], max_variance: float, fields: dict[str, Any]) -> L:
    cost_bounds = {key: fields.pop(key) for key in COST_KEYWORDS if key in fields}
    field_names = [field.name for field in dataclasses.fields(cls)]
    for name in fields:
        if name not in field_names:
            raise build_unknown_name_error("component", name, field_names)
    defaults: dict[str, Any] = {"risk": VarianceLimit()}
    algorithm = cls(**defaults | fields)
    if cost_bounds := flatten_cost_bounds(cost_bounds):
        algorithm = dataclasses.replace(
            algorithm, risk=add_cost_bounds(algorithm.risk, cost_bounds)
        )
    if isinstance(max_variance, float) and max_variance == math.inf:
        return algorithm  # An objective passed as `risk` keeps its own bound.
    return configure(algorithm, {"risk.max_variance": max_variance})


def _build_compatible(
    compatible: CompatibleCritic, max_variance: float, average: bool, components: dict[str, Any]
) -> Algorithm:
    if average:
        return rs_ac(
            max_variance, **{"gradient": AverageRewardEstimator(compatible=compatible)} | components
        )
    return score(
        max_variance, **{"gradient": ScoreFunctionEstimator(compatible=compatible)} | components
    )
