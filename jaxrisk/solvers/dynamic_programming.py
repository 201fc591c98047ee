"""Solves the tail objectives whose optimum in a known model is a Markov policy."""

import dataclasses
import functools

import numpy as np

from jaxrisk.envs.horizon import replace_mdp
from jaxrisk.envs.model import Model
from jaxrisk.evaluation.approximate import ApproximateReturnDistribution
from jaxrisk.evaluation.atoms import TooLargeError
from jaxrisk.evaluation.bounded import DEFAULT_WORK, split_mixture
from jaxrisk.evaluation.conversion import build_policy_spec
from jaxrisk.evaluation.evaluate import EvaluationBudget, PolicyEvaluation, make_key
from jaxrisk.evaluation.policy_return import OUTLIER_RATIO, PolicyReturn, mix_distributions
from jaxrisk.evaluation.returns import ReturnDistribution
from jaxrisk.evaluation.sampling import sample_policy
from jaxrisk.measures import Distribution, Entropic, EVaR, Mean
from jaxrisk.objectives import Objective
from jaxrisk.planning.entropic import EntropicProgram
from jaxrisk.policies.adaptive import AdaptivePolicy
from jaxrisk.policies.tabular import TabularPolicy
from jaxrisk.policies.trained import TrainedPolicy
from jaxrisk.solvers.selection import Candidate, is_candidate_feasible, select_by_bounds

ESTIMATION_STREAM = 4
ESTIMATION_TRANSITIONS = 2**23
ESTIMATION_WORK = DEFAULT_WORK / 4
APPROXIMATE_WORK_FRACTION = 1 / 8
"""The factor on both budgets for a model that is itself an estimate."""
SELECTION_STREAM = 3
SELECTION_BUDGET = EvaluationBudget(z=5.0)
"""A candidate that can only be sampled must be feasible by this many standard errors, so that it
also passes the final evaluation, which uses an independent sample."""


class DynamicProgrammingSolver:
    """Maximizes the entropic risk or the EVaR, and detects when the risk-neutral policy is optimal.

    Attributes:
      model: The known model.
      is_approximate: Whether candidates have estimates in place of bounds.
      neutral_policy: Its risk-neutral optimum, subject to any constraints on expected costs.
      neutral_returns: The approximate return distribution of that policy.
      clipped_model: `model` with any extreme rare reward clipped, for choosing scales.
      clipped_returns: The return distribution of `neutral_policy` in `clipped_model`.
      return_scale: A typical deviation of the return.
    """

    def __init__(
        self, model: Model, neutral_policy: TabularPolicy, level: float | None, is_approximate: bool
    ) -> None:
        """Estimate the return's scale. `level` is the `Chance` threshold, or None if unused."""
        self.model = model
        self.is_approximate = is_approximate
        self.neutral_policy = neutral_policy
        self.neutral_returns = self.estimate_returns(neutral_policy)
        self.clipped_model = _clip_outliers(model, self.neutral_returns)
        self.clipped_returns = self.neutral_returns
        if self.clipped_model is not model:
            self.clipped_returns = self.estimate_returns(neutral_policy, self.clipped_model)
        mean = self.neutral_returns.mean
        self.return_scale = float(self.clipped_returns.std)
        # A constant return with the best mean is optimal for every measure, unless it is below
        # `level`. A standard deviation of at most 1e-13 times the mean is rounding error.
        self._is_constant = self.return_scale <= 1e-13 * abs(mean)
        if self._is_constant and level is not None and level > mean:
            self._is_constant = False
            self.return_scale = level - mean

    def solve(self, objective: Objective) -> Candidate | None:
        """Return the solution, or None if `objective` may need a history-dependent policy."""
        measure = objective.measures[0]
        if self._is_constant:
            return self.evaluate(objective, self.neutral_policy)
        if type(measure) in (Entropic, EVaR) and not objective.constraints:
            candidates = [
                self.evaluate(
                    objective, TabularPolicy.from_probabilities(self.model, probabilities)
                )
                for probabilities in self.list_optimal_policies(measure)
            ]
            return select_by_bounds(objective, candidates)
        return_objective = dataclasses.replace(objective, constraints=objective.return_constraints)
        if type(measure) is Mean and return_objective.is_feasible(
            return_objective.summarize(self.neutral_returns)
        ):
            candidate = self.evaluate(objective, self.neutral_policy)
            if is_candidate_feasible(objective, candidate):
                return candidate._replace(multipliers=np.zeros(len(objective.constraints)))
        return None

    def list_optimal_policies(self, measure: Entropic | EVaR) -> list[np.ndarray]:
        """Return the probabilities of Markov policies, of which one maximizes `measure`."""
        if isinstance(measure, Entropic):
            return [self._entropic_program.solve_entropic(measure.aversion)]
        max_reward = np.abs(self.model.mdp.reward).max()
        max_scale = max(float(self.neutral_returns.std), max_reward, self.return_scale)
        return self._entropic_program.solve_evar(measure.tail, self.return_scale, max_scale)

    def evaluate(
        self,
        objective: Objective,
        policy: TabularPolicy | AdaptivePolicy,
        distribution: ReturnDistribution | None = None,
        is_too_large: bool = False,
    ) -> Candidate:
        """Return `policy` as a candidate, reusing its return `distribution` if that is known.

        Args:
          is_too_large: Whether bounding the distribution has failed, so that it must be sampled.
        """
        if self.is_approximate:
            components, weights = split_mixture(policy)
            returns = mix_distributions(list(map(self.estimate_returns, components)), weights)
            distribution = ApproximateReturnDistribution(returns)
        evaluation = PolicyEvaluation(
            self.model,
            policy,
            objective,
            stream=SELECTION_STREAM,
            budget=SELECTION_BUDGET._replace(bounding_work=0 if is_too_large else None),
            known_distribution=distribution,
        )
        return Candidate(policy, evaluation.statistics, distribution=evaluation.distribution)

    def estimate_returns(
        self, policy: TabularPolicy | AdaptivePolicy, model: Model | None = None
    ) -> Distribution:
        """Return an approximate return distribution of `policy`, sampled if the model is large."""
        model = model or self.model
        fraction = APPROXIMATE_WORK_FRACTION if self.is_approximate else 1
        try:
            work = fraction * ESTIMATION_WORK
            return PolicyReturn(model, policy, work, allows_coarse=False).distribution
        except TooLargeError:
            # All policies get the same random numbers, which makes their differences more precise.
            key = make_key(0, ESTIMATION_STREAM)
            spec = build_policy_spec(model, policy)
            sample = sample_policy(spec, key, fraction * ESTIMATION_TRANSITIONS)
            return sample.build_distribution().distribution

    @functools.cached_property
    def _entropic_program(self) -> EntropicProgram:
        return EntropicProgram(self.model.problem, self.neutral_policy.probabilities)


def estimate_signed_costs(model: Model, policy: TrainedPolicy, objective: Objective) -> np.ndarray:
    """Return the negated expected cost of every cost constraint, on common random numbers."""
    budget = EvaluationBudget(ESTIMATION_TRANSITIONS)
    evaluation = PolicyEvaluation(model, policy, stream=ESTIMATION_STREAM, budget=budget)
    return np.array(
        [
            evaluation.estimate_signal(constraint.signal, Objective(Mean())).value.mean
            for constraint in objective.cost_constraints
        ]
    )


def _clip_outliers(model: Model, returns: Distribution) -> Model:
    """Return `model` with any rare reward clipped that would dominate the standard deviation."""
    low, median, high = (float(returns.quantile(level)) for level in (0.01, 0.5, 0.99))
    top = median if median > low else high
    if not 0 < OUTLIER_RATIO * (top - low) < returns.std:
        return model
    max_reward = 8 * max(abs(low), abs(top))  # The factor is an empirical choice.
    mdp = dataclasses.replace(model.mdp, reward=model.mdp.reward.clip(-max_reward, max_reward))
    return model._replace(problem=replace_mdp(model.problem, mdp))
