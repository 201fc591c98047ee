"""Hashes an experiment, so that an output directory is resumed only by the same experiment."""

import dataclasses
import hashlib
import json
from pathlib import Path

import jax
import numpy as np

from jaxrisk import rollout
from jaxrisk.algorithms.batched.pathwise import Pathwise
from jaxrisk.algorithms.batched.ppo import PPO
from jaxrisk.algorithms.learner import Learner
from jaxrisk.algorithms.primal_dual import Algorithm
from jaxrisk.core.files import PATH_KEYS
from jaxrisk.core.settings import replace_fields
from jaxrisk.core.tracing import hash_jaxpr
from jaxrisk.core.types import ArrayTree
from jaxrisk.envs.batch import get_batch_signature
from jaxrisk.envs.model import Model
from jaxrisk.envs.protocol import Problem
from jaxrisk.estimators.actor_critic import AverageRewardEstimator
from jaxrisk.estimators.exact import ExactCompatibleEstimator, ExactEstimator
from jaxrisk.estimators.exploring import ExploringEstimator
from jaxrisk.estimators.monte_carlo import MonteCarloEstimator
from jaxrisk.estimators.mvpi import MVPIEstimator
from jaxrisk.estimators.newton import NewtonEstimator
from jaxrisk.estimators.perturbation import Perturbation
from jaxrisk.estimators.probing import ProbingEstimator
from jaxrisk.estimators.score import ScoreFunctionEstimator
from jaxrisk.policies.neural import NetworkPolicy
from jaxrisk.sweeps.grid import Grid
from jaxrisk.sweeps.group import serialize_settings

HASHED_EPISODES = 64
"""The number of episodes with which a simulator is traced, or sampled, to compute its hash."""
STORED_NAMES: dict[type, str] = {
    Perturbation: "Perturbation",
    NewtonEstimator: "Newton",
    ScoreFunctionEstimator: "Score",
    ExploringEstimator: "Exploring",
    ProbingEstimator: "Probing",
    AverageRewardEstimator: "AverageReward",
    ExactEstimator: "Exact",
    ExactCompatibleEstimator: "ExactFit",
    MonteCarloEstimator: "Episodes",
    MVPIEstimator: "PerStepPenalty",
    PPO: "PPO",
    Pathwise: "Pathwise",
}
"""The components' names in the hash. Changing one stops stored sweeps from resuming."""


def hash_experiment(grid: Grid) -> str:
    """Return a hash of all the settings, including defaults, and of the data, but not the seeds."""
    digest = hashlib.sha256()

    def add_to_digest(*data: object) -> None:
        digest.update(json.dumps(data, default=lambda value: np.asarray(value).tolist()).encode())

    # A file is identified by its name and data, so the working directory does not matter.
    axes = [
        [name, [Path(str(value)).name for value in values] if name in PATH_KEYS else values]
        for name, values in grid.swept_values.items()
    ]
    add_to_digest(list(grid.axes), grid.shape, axes)
    for group in grid.groups:
        learner = group.learner
        settings = serialize_settings(learner)
        if learner.risk.augments_state:
            # These objectives list a setting for every registered measure, used or not.
            add_to_digest(learner.risk.labels + learner.risk.cost_labels, settings["risk.tail"])
            settings = {
                key: value for key, value in settings.items() if not key.startswith("risk.")
            }
            objective = dataclasses.replace(group.example_learner.risk, shared_settings={})
            learner = replace_fields(learner, {"risk": objective})
        add_to_digest((_get_stored_name(learner), learner.risk.name), settings, group.iterations)
        add_to_digest(
            [(_describe_code(group.example_learner, model), model.labels) for model in group.models]
        )
        for leaf in jax.tree.leaves([learner, *(model.problem for model in group.models)]):
            digest.update(np.asarray(leaf).tobytes())
    return digest.hexdigest()


def _get_stored_name(learner: Learner) -> str:
    cls = type(learner.gradient if isinstance(learner, Algorithm) else learner)
    return STORED_NAMES.get(cls, cls.__name__)


def _describe_code(learner: Learner, model: Model) -> object:
    """Return a description of the problem's sizes and of any user-defined code, for the hash."""
    problem = model.problem
    key = jax.random.key(0)
    if _has_user_code(learner):
        return hash_jaxpr(
            jax.make_jaxpr(lambda: learner.step(problem, learner.init(problem, key)))()
        )
    if model.is_known:
        return get_batch_signature(problem)

    def take_initial_step(problem: Problem, key: jax.Array) -> ArrayTree:
        problem, policy, _ = learner.get_policy(problem, None)
        states = problem.reset(key, HASHED_EPISODES)
        if isinstance(policy, NetworkPolicy):
            params = policy.sample_params(problem, key)
        else:
            params = policy.init(problem)
        return states, rollout.sample_transitions(problem, policy, params, states, key, 0.0)

    jaxpr = jax.make_jaxpr(take_initial_step)(problem, key)
    # A host callback hides its constants from the jaxpr, so hash sampled returns as well.
    returns = None
    if "callback" in str(jaxpr):
        observed_problem, policy, _ = learner.get_policy(problem, None)
        sample = rollout.sample_rewards if problem.average else rollout.sample_returns
        params = policy.init(observed_problem)
        returns = sample(observed_problem, policy, params, key, HASHED_EPISODES, 0.0)
    time_limit = getattr(problem, "time_limit", None)
    return hash_jaxpr(jaxpr), returns, problem.horizon, problem.average, time_limit


def _has_user_code(component: object) -> bool:
    """Return whether `component` holds a function or a component from outside this package."""
    if isinstance(component, tuple):
        return any(map(_has_user_code, component))
    is_user_defined = not type(component).__module__.startswith("jaxrisk.")
    if not dataclasses.is_dataclass(component):
        return is_user_defined and callable(component)
    children = (getattr(component, field.name) for field in dataclasses.fields(component))
    return is_user_defined or any(map(_has_user_code, children))
