"""Selects a model-free search's result, and evaluates it on episodes that had no part in that."""

from collections.abc import Sequence

import jax
import numpy as np

from jaxrisk.core.errors import InputError
from jaxrisk.envs.model import Model
from jaxrisk.envs.protocol import Problem
from jaxrisk.evaluation.conversion import build_policy_spec, build_trained_policy
from jaxrisk.evaluation.held_out import HeldOutSample, has_held_out_states
from jaxrisk.evaluation.returns import build_nan_statistics
from jaxrisk.evaluation.sampling import MIN_EVALUATION_TRANSITIONS, MonteCarloSample, sample_policy
from jaxrisk.objectives import Objective
from jaxrisk.policies.spec import PolicySpec
from jaxrisk.policies.tabular import TabularPolicy
from jaxrisk.policies.trained import TrainedPolicy
from jaxrisk.runner.batching import stack_runs
from jaxrisk.solvers.racing import select_by_racing
from jaxrisk.solvers.selection import Candidate, select_best


class FinalSelection:
    """The last stage of every model-free search on one problem.

    Args:
      problem: The training problem: `model.problem`, possibly without its horizon.
      initial_policy: The user's policy, or None. On a simulator it is a finalist of every race.

    Attributes:
      transitions: The number of transitions simulated for selection and evaluation.
      final_transitions: The size of the largest final evaluation so far.
    """

    def __init__(
        self, model: Model, problem: Problem, seed: int, initial_policy: TrainedPolicy | None
    ) -> None:
        self._model = model
        self._problem = problem
        self._seed = seed
        self._initial_policy = None if model.is_known else initial_policy
        self._key: jax.Array | None = None
        self.transitions = 0
        self.final_transitions = 0.0

    def select(
        self, objective: Objective, finalists: Sequence[PolicySpec], transitions: float
    ) -> Candidate:
        """Return the winning finalist, with statistics from a new sample of about `transitions`."""
        specs = list(finalists)
        if self._initial_policy is not None:
            specs.append(build_policy_spec(self._model, self._initial_policy))
        if has_held_out_states(self._problem):
            winner = self._select_by_validation(objective, specs)
        else:
            winner, racing_transitions = select_by_racing(
                specs, objective, self.split_key(), transitions
            )
            self.transitions += racing_transitions
        spec = specs[winner]
        sample = self._sample_winner(spec, transitions)
        self.transitions += sample.transitions
        self.final_transitions = max(self.final_transitions, transitions)
        statistics = sample.estimate_statistics(objective.remove_costs())
        distribution = None if self._problem.average else sample.build_distribution()
        if self._initial_policy is not None and winner == len(finalists):
            return Candidate(self._initial_policy, statistics, None, distribution)
        policy = build_trained_policy(self._model._replace(problem=self._problem), spec)
        if isinstance(policy, TabularPolicy):  # Restore the horizon.
            policy = TabularPolicy.from_probabilities(self._model, policy.probabilities)
        return Candidate(policy, statistics, spec.params, distribution)

    def split_key(self) -> jax.Array:
        """Return a new PRNG key."""
        key = jax.random.key(self._seed) if self._key is None else self._key
        self._key, new_key = jax.random.split(key)
        return new_key

    def _sample_winner(
        self, spec: PolicySpec, transitions: float
    ) -> MonteCarloSample | HeldOutSample:
        if not self._model.is_known:
            return sample_policy(spec, self.split_key(), transitions)
        # The reported statistics will come from the model, so a small sample is enough.
        sample = MonteCarloSample(spec, self.split_key(), not self._problem.average)
        sample.ensure_batches(sample.count_batches_within(MIN_EVALUATION_TRANSITIONS))
        if sample.failure_message:
            raise InputError(sample.failure_message)
        return sample

    def _select_by_validation(self, objective: Objective, specs: Sequence[PolicySpec]) -> int:
        """Select on the validation states, since a race on the training data favors overfitting."""
        key = self.split_key()
        rows = []
        for spec in specs:
            try:
                sample = HeldOutSample(spec, key, "validation")
            except InputError:
                rows.append(build_nan_statistics(objective))
                continue
            self.transitions += sample.transitions
            rows.append(sample.estimate_statistics(objective))
        estimate, low, high, _ = stack_runs(rows)
        violations = np.maximum(*map(objective.compute_max_excess, (low, high)))
        return select_best(objective.compute_value(estimate), violations[:, None], estimate.mean)
