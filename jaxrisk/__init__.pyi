from . import algorithms, measures
from .algorithms import score, sf, spsa
from .algorithms.actor import Actor
from .algorithms.batched.pathwise import Pathwise
from .algorithms.batched.ppo import PPO
from .algorithms.learner import Info, Learner
from .algorithms.multiplier import GeometricMultiplier, Multiplier
from .algorithms.policy_extraction import policy_of
from .algorithms.primal_dual import Algorithm
from .algorithms.quantile_tracker import QuantileTracker
from .algorithms.registry import register_algorithm
from .algorithms.state import State
from .algorithms.training import init, step, train
from .algorithms.validation import Validation
from .backends.cpu_fusion import fuse_larger_loops
from .core.errors import InputError
from .core.moments import Moments
from .core.schedules import Schedule
from .core.settings import configure
from .core.struct import pytree_dataclass, static_field
from .critics.average import AverageCritic
from .critics.compatible import CompatibleCritic
from .critics.gaussian import GaussianCritic
from .critics.neural import NetworkCritic
from .critics.variance import VarianceCritic
from .envs.arrays import from_arrays
from .envs.average_reward import with_average_reward
from .envs.batch import stack
from .envs.horizon import with_horizon
from .envs.labels import Labels
from .envs.log import TransitionLog
from .envs.model import Model
from .envs.outcomes import from_outcomes, with_start
from .envs.protocol import CostOutcome, Features, Outcome, Problem, Transition
from .envs.return_augmentation import with_threshold
from .envs.spaces import Box, Choices
from .envs.tabular import TabularMDP
from .estimators.base import Estimate, Estimator, ascent
from .estimators.exploring import ExploringEstimator
from .estimators.perturbation import Perturbation
from .estimators.score import ScoreFunctionEstimator
from .evaluation.comparison import Comparison, compare
from .evaluation.costs import evaluate_costs
from .evaluation.distribution import distribution
from .evaluation.returns import IntervalEstimate, ReturnDistribution
from .io.export import export
from .io.load import load
from .io.logs import from_log
from .io.policies import load_policy
from .networks.custom import Network
from .networks.inputs import NetworkInput
from .networks.mlp import MLP
from .objectives import (
    Constraint,
    LeastVariance,
    Objective,
    SharpeRatio,
    TailGoal,
    VarianceLimit,
    VariancePenalty,
)
from .planning.evaluation import evaluate
from .planning.gradients import (
    action_values,
    compatible_fit,
    exact_gradients,
    policy_gradient,
    probabilities_of,
)
from .policies.gibbs import Gibbs
from .policies.neural import NetworkPolicy
from .policies.normalized import NormalizedPolicy
from .policies.protocol import ParametricPolicy
from .policies.spec import PolicySpec
from .policies.tabular import TabularPolicy
from .policies.trained import TrainedPolicy
from .problems.from_functions import simulator
from .problems.gym import from_gymnasium
from .problems.gymnax import from_gymnax
from .runner.cluster import join_job
from .runner.sharding import map_runs
from .solvers.frontier import frontier
from .solvers.solution import Solution
from .solvers.solve import solve
from .sweeps.axes import sobol
from .sweeps.sweep import sweep

__all__ = [
    "MLP",
    "PPO",
    "Actor",
    "Algorithm",
    "AverageCritic",
    "Box",
    "Choices",
    "Comparison",
    "CompatibleCritic",
    "Constraint",
    "CostOutcome",
    "Estimate",
    "Estimator",
    "ExploringEstimator",
    "Features",
    "GaussianCritic",
    "GeometricMultiplier",
    "Gibbs",
    "Info",
    "InputError",
    "IntervalEstimate",
    "Labels",
    "Learner",
    "LeastVariance",
    "Model",
    "Moments",
    "Multiplier",
    "Network",
    "NetworkCritic",
    "NetworkInput",
    "NetworkPolicy",
    "NormalizedPolicy",
    "Objective",
    "Outcome",
    "ParametricPolicy",
    "Pathwise",
    "Perturbation",
    "PolicySpec",
    "Problem",
    "QuantileTracker",
    "ReturnDistribution",
    "Schedule",
    "ScoreFunctionEstimator",
    "SharpeRatio",
    "Solution",
    "State",
    "TabularMDP",
    "TabularPolicy",
    "TailGoal",
    "TrainedPolicy",
    "Transition",
    "TransitionLog",
    "Validation",
    "VarianceCritic",
    "VarianceLimit",
    "VariancePenalty",
    "action_values",
    "algorithms",
    "ascent",
    "compare",
    "compatible_fit",
    "configure",
    "distribution",
    "evaluate",
    "evaluate_costs",
    "exact_gradients",
    "export",
    "from_arrays",
    "from_gymnasium",
    "from_gymnax",
    "from_log",
    "from_outcomes",
    "frontier",
    "fuse_larger_loops",
    "init",
    "join_job",
    "load",
    "load_policy",
    "map_runs",
    "measures",
    "policy_gradient",
    "policy_of",
    "probabilities_of",
    "pytree_dataclass",
    "register_algorithm",
    "score",
    "sf",
    "simulator",
    "sobol",
    "solve",
    "spsa",
    "stack",
    "static_field",
    "step",
    "sweep",
    "train",
    "with_average_reward",
    "with_horizon",
    "with_start",
    "with_threshold",
]
