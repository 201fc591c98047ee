"""Compatible function approximation of the advantage, fitted from samples."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxrisk.backends.indexing import INDEX_DTYPE
from jaxrisk.core.moments import Moments
from jaxrisk.core.ranges import Fraction
from jaxrisk.core.schedules import Schedule
from jaxrisk.core.struct import pytree_dataclass, static_field
from jaxrisk.critics.weights import LinearWeights, SparseFeatures, compute_step_scale
from jaxrisk.envs.protocol import Problem, Transition, has_discrete_observations


@pytree_dataclass
class CompatibleCritic:
    """The compatible approximator f_w = w · ψ, where ψ = ∇ log π(a|s) (Sutton et al. 2000).

    The mean and the variance have separate weights w, which follow the same update:

        z ← λz + ψ        w += c (δ − w · ψ) z

    z is the eligibility trace, and the target δ is the sampled advantage from a separate
    state-value critic. f_w has zero mean in every state, so it approximates the advantage. The
    least-squares solution w is the natural gradient.

    The policy must be `Gibbs` for discrete observations, and `NetworkPolicy` for a simulator.

    Attributes:
      natural: Whether the actor follows w itself (Bhatnagar et al. 2009) instead of Σ_a ∇π f_w.
      step: The schedule of the step size c.
      trace: The trace decay λ. A value near 1 removes the bias that an inaccurate state-value
        critic causes in the gradient. None is equivalent to 0, and stores no trace.
      normalise: Whether to divide c by the maximum |φ|² of the policy's features φ. On a simulator
        the divisor is the maximum |ψ|² in the rollout.
    """

    natural: bool = static_field(default=False)
    step: Schedule = Schedule(0.02, exponent=0.7, delay=1000.0)
    trace: Fraction | None = None
    normalise: bool = static_field(default=True)

    def init(self, problem: Problem, policy: Any) -> LinearWeights:
        """Create the initial weights.

        Args:
          problem: The problem to train on.
          policy: The `Gibbs` policy, or for a simulator the `NetworkPolicy`.

        Returns:
          The weights w = 0 for both moments.
        """
        has_trace = self.trace is not None
        if not has_discrete_observations(problem):
            return LinearWeights.zeros(1, len(policy.init(problem)), has_trace)
        features = policy.get_features(problem)
        if features is None:
            state_count, action_count = np.shape(problem.action_mask)
            return LinearWeights.zeros(state_count, action_count, has_trace)
        step_scale = compute_step_scale(features[..., None]) if self.normalise else None
        return LinearWeights.zeros(1, features.shape[-1], has_trace, step_scale)

    def compute_scores(
        self, problem: Problem, policy: Any, params: Array, transitions: Transition
    ) -> SparseFeatures:
        """Compute the compatible features ψ = ∇ log π(a|s).

        Args:
          problem: The problem that generated the transitions.
          policy: The `Gibbs` policy, or for a simulator the `NetworkPolicy`.
          params: The policy's parameters θ.
          transitions: The transitions, with a leading axis of size `rollout_length`.

        Returns:
          ψ for every transition, with a leading axis of size `rollout_length`.
        """
        single_block = jnp.zeros(len(transitions.reward), INDEX_DTYPE)
        if not has_discrete_observations(problem):
            compute_batch_scores = jax.vmap(
                jax.grad(policy.compute_log_probability), (None, None, 0, 0)
            )
            scores = compute_batch_scores(params, problem, transitions.state, transitions.action)
            return SparseFeatures(single_block, scores[..., None])
        probabilities = policy.compute_probabilities(params, problem)
        one_hot_actions = jax.nn.one_hot(transitions.action, probabilities.shape[1])
        logit_scores = one_hot_actions - probabilities[transitions.state]
        features = policy.get_features(problem)
        if features is None:
            return SparseFeatures(transitions.state, logit_scores[..., None])
        scores = jnp.sum(logit_scores[..., None] * features[transitions.state], axis=1)
        return SparseFeatures(single_block, scores[..., None])

    def update(
        self,
        weights: LinearWeights,
        score: SparseFeatures,
        targets: Moments,
        is_last: ArrayLike,
        step_size: ArrayLike,
    ) -> LinearWeights:
        """Apply the update for one transition.

        Args:
          weights: The current weights.
          score: The transition's ψ.
          targets: The sampled advantages δ of the mean and of the variance, as scalars.
          is_last: Whether the transition is the last of its episode, which resets the trace.
          step_size: The step size c, a scalar.

        Returns:
          The updated weights.
        """
        mean_advantage, variance_advantage = weights.predict_pair(score)
        increments = (
            step_size * (targets.mean - mean_advantage),
            step_size * (targets.variance - variance_advantage),
        )
        decay = (0.0 if self.trace is None else self.trace) * (1 - jnp.asarray(is_last, float))
        return weights.apply_update(score, increments, (decay, decay))

    def get_natural_gradients(self, weights: LinearWeights, params: Array) -> Moments:
        """Return the fitted w of both moments, which estimate their natural gradients.

        Args:
          weights: The current weights.
          params: The policy's parameters. Only their shape is used.

        Returns:
          The w of the mean and of the variance, with the shape of `params`.
        """
        variance_weights, mean_weights = jnp.moveaxis(weights.table, -1, 0)
        return Moments(mean_weights.reshape(params.shape), variance_weights.reshape(params.shape))
