"""Simultaneous-perturbation gradients: SPSA and the smoothed functional (SF).

The policy's parameters θ are perturbed by βΔ, where Δ is a direction and β is the perturbation
size. `perturbed_rollouts` defines the nominal rollout and the branches.
"""

from typing import Annotated, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from annotated_types import Ge, Le
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Float

from jaxrisk import rollout
from jaxrisk.backends.barrier import materialize
from jaxrisk.backends.indexing import INDEX_DTYPE
from jaxrisk.backends.random import sample_rademacher
from jaxrisk.backends.reductions import sum_leading_axis
from jaxrisk.backends.rows import Table, count_rows, has_sparse_visits
from jaxrisk.core.moments import Moments, shift_mean
from jaxrisk.core.ranges import NonNegative, Positive
from jaxrisk.core.schedules import Schedule
from jaxrisk.core.struct import pytree_dataclass, static_field
from jaxrisk.core.types import Params
from jaxrisk.critics.td import is_tabular_critic
from jaxrisk.critics.variance import VarianceCritic
from jaxrisk.envs.protocol import Problem
from jaxrisk.estimators.base import Estimate, RolloutEstimator
from jaxrisk.estimators.episode_statistics import EpisodeStatistics, suggest_smoothing
from jaxrisk.estimators.occupancy import Occupancies
from jaxrisk.estimators.perturbed_rollouts import CommonRollouts, PerturbationState, replicate_tree
from jaxrisk.estimators.start_distribution import sample_start_observations
from jaxrisk.policies.gibbs import is_tabular_policy
from jaxrisk.policies.protocol import ParametricPolicy
from jaxrisk.rollout import BatchedRolloutState, RolloutNoise

T = TypeVar("T")
Directions = Float[Array, "directions parameters"]


class PerturbationDraws(NamedTuple):
    """All the randomness of one estimate.

    Attributes:
      directions: The directions Δ.
      shifts: The vectors that are scaled by β and added to θ. They equal Δ unless a Hessian
        estimate needs a second direction.
      noise: The noise that is common to all rollouts.
      start_observations: A sample of the start distribution, on which the critics are evaluated.
    """

    directions: Directions
    shifts: Directions
    noise: RolloutNoise
    start_observations: Array


class PerturbationEvaluations(NamedTuple):
    """The evaluations behind an estimate, which `Estimate.auxiliary` holds.

    Attributes:
      draws: The random inputs.
      shifted_moments: The moments for θ + β · shifts and, if the difference is two-sided, for
        θ − β · shifts; shape [sides, directions].
      unshifted_moments: The moments for θ.
    """

    draws: PerturbationDraws
    shifted_moments: Moments
    unshifted_moments: Moments


@pytree_dataclass
class Perturbation(RolloutEstimator):
    """Estimates gradients by finite differences between rollouts of θ ± βΔ.

    A `VarianceCritic` evaluates every rollout, and all use common random numbers.

    Attributes:
      distribution: The distribution of the entries of Δ: "rademacher" (±1) for SPSA, "gaussian" for
        SF, or "hadamard" for SPSA on successive rows of a Hadamard matrix, whose errors cancel over
        a cycle of rows.
      size: The perturbation size β.
      directions: The number of directions Δ that one iteration evaluates and averages over.
      two_sided: Whether to compare θ + βΔ with θ − βΔ instead of with θ.
      rollout_length: The number of transitions during which Δ is fixed. With 1, a perturbed critic
        averages over all Δ, and almost no signal remains. If None, `Algorithm.plan` chooses it,
        and it is otherwise 1,024.
      restart_rate: The per-step probability of restarting an episode, as a multiple of about 1 − γ;
        see `rollout.compute_restart_probability`.
      branch: Whether every perturbed rollout starts from a copy of the state and the critic of the
        rollout of θ, so that it differs only by Δ. If False, it continues from its previous state,
        as in the published algorithm.
      branch_step: The step size of a branch's critic, indexed by the transition within the rollout.
        It starts large, to propagate the effect of Δ back to the initial state, and then decays to
        average out noise. Local differences do not use it.
      centre: Whether the critics learn the return minus its mean in a pilot rollout. Unvisited
        states then have an average value instead of 0, whatever the level of the rewards.
      local: Whether each state's logits follow the difference of the TD errors in that state alone,
        which removes the noise from all other states. It applies to branches if the policy and the
        critic are tables. Otherwise every parameter follows the difference at the initial state.
    """

    distribution: Literal["rademacher", "gaussian", "hadamard"] = static_field(default="rademacher")
    size: Positive = 1.6
    directions: Annotated[int, Ge(1), Le(4096)] = static_field(default=3)
    two_sided: bool = static_field(default=True)
    restart_rate: NonNegative = 1.0
    branch: bool = static_field(default=True)
    branch_step: Schedule = Schedule(0.8, exponent=1.0, delay=70.0)
    centre: bool = static_field(default=True)
    local: bool = static_field(default=True)

    critic_types = (VarianceCritic,)
    default_hidden_layers = 0

    @property
    def perturbed_rollouts(self) -> int:
        """The number of rollouts per iteration in addition to the nominal rollout of θ."""
        if self._has_unperturbed_branch:
            return self._shifted_rollout_count + 1
        return self._shifted_rollout_count

    @property
    def parallel_rollout_count(self) -> int:
        """The number of rollouts per iteration, including the nominal rollout of θ."""
        return 1 + self.perturbed_rollouts

    def is_local(self, problem: Problem, policy: ParametricPolicy, critic: VarianceCritic) -> bool:
        """Return whether the differences are local for these components.

        Args:
          problem: The problem to train on.
          policy: The parametric policy.
          critic: The critic that `on` returned.
        """
        is_tabular = is_tabular_policy(policy, problem) and is_tabular_critic(critic, problem)
        return self.local and self.branch and is_tabular

    def accepts_lazy_table(
        self, problem: Problem, policy: ParametricPolicy, critic: VarianceCritic
    ) -> bool:
        """Return whether the differences are local, and a rollout visits few of the states.

        Args:
          problem: The problem to train on.
          policy: The parametric policy.
          critic: The critic that `on` returned.
        """
        is_local = self.is_local(problem, policy, critic)
        return is_local and has_sparse_visits(len(problem.action_mask), self.step_count)

    def suggest_settings(
        self, problem: Problem, policy: ParametricPolicy, critic: VarianceCritic
    ) -> dict[str, float]:
        """Suggest settings; see `Estimator.suggest_settings`.

        Args:
          problem: The problem to train on.
          policy: The parametric policy.
          critic: The critic that `on` returned.
        """
        if self.is_local(problem, policy, critic):
            return {
                "actor.memory": 0.8,
                "actor.reach_growth": 0.025,
                "actor.decay": 0.2,
                "actor.time_scale": 10.0,
            }
        return suggest_smoothing(problem, critic) if self.branch else {}

    def count_transitions(self, iteration_count: int) -> int:
        """Count the transitions that a run consumes from its budget.

        Args:
          iteration_count: The number of calls of `estimate`.

        Returns:
          The number of transitions in the pilot rollout and in all rollouts of those calls.
        """
        pilot_count = 1 if self.centre else 0
        return self.step_count * (pilot_count + iteration_count * self.parallel_rollout_count)

    def estimate_run_bytes(self, pair_count: int, parameter_count: int) -> int:
        """Estimate the memory of one run.

        Args:
          pair_count: The number of state-action pairs; 0 for a simulator.
          parameter_count: The total number of scalars in θ.

        Returns:
          A conservative number of bytes.
        """
        # Rough allowances: 16 bytes per table entry of a rollout, and 128 per recorded step.
        bytes_per_rollout = 16 * max(pair_count, parameter_count)
        return bytes_per_rollout * self.parallel_rollout_count + 128 * self.step_count

    def init(
        self,
        problem: Problem,
        policy: ParametricPolicy,
        critic: VarianceCritic,
        params: Params,
        key: Array,
    ) -> PerturbationState:
        """Create the estimator's state.

        Args:
          problem: The problem to train on.
          policy: The parametric policy.
          critic: The critic that `on` returned.
          params: The initial θ, any pytree of arrays.
          key: The PRNG key for the initial state and the pilot rollout.

        Returns:
          The state to pass to the first call of `estimate` as `carried`.
        """
        noise = self._draw_noise(problem, policy, key)
        offset = rollout.estimate_pilot_mean(problem, policy, params, noise) if self.centre else 0.0
        nominal = BatchedRolloutState(noise.initial_state.env_state, critic.init(problem))
        is_local = self.is_local(problem, policy, critic)
        return PerturbationState(
            nominal=nominal,
            perturbed=None if self.branch else replicate_tree(nominal, self.perturbed_rollouts),
            return_offset=jnp.asarray(offset, float),
            timestep=jnp.asarray(noise.initial_state.timestep),
            statistics=EpisodeStatistics.zeros() if self.branch else None,
            occupancies=Occupancies.zeros(len(params)) if is_local else None,
        )

    def estimate(
        self,
        problem: Problem,
        policy: ParametricPolicy,
        critic: VarianceCritic,
        params: Params,
        carried: PerturbationState,
        key: Array,
        iteration: ArrayLike,
    ) -> tuple[PerturbationState, Estimate]:
        """Simulate θ and its perturbations, and compare the predictions of their critics.

        Args:
          problem: The problem to train on.
          policy: The parametric policy.
          critic: The critic that `on` returned.
          params: The current θ, any pytree of arrays.
          carried: The estimator's state, from `init` or from the previous iteration.
          key: This iteration's PRNG key.
          iteration: The zero-based iteration index.

        Returns:
          The updated state, and the estimate for `params`.
        """
        if carried.occupancies is not None:
            return self._estimate_locally(problem, policy, critic, params, carried, key, iteration)
        flat_params, unravel = ravel_pytree(params)
        draws = self.draw_perturbations(problem, policy, flat_params.size, key, iteration)
        perturbed_params = jax.vmap(unravel)(flat_params + self.compute_offsets(draws.shifts))
        rollouts = CommonRollouts(
            problem, policy, critic, carried, draws.noise, draws.start_observations
        )
        state, moments = self._advance_nominal(rollouts, params, iteration)
        if carried.perturbed is None:
            branches = replicate_tree(carried.nominal, self.perturbed_rollouts)
            step_sizes = self.branch_step(jnp.arange(self.step_count))
            _, predictions = rollouts.train_critics(perturbed_params, branches, step_sizes)
        else:
            step_sizes = jnp.full(self.step_count, critic.step(iteration))
            perturbed, predictions = rollouts.train_critics(
                perturbed_params, carried.perturbed, step_sizes
            )
            state = state._replace(perturbed=perturbed)
        offset = carried.return_offset
        unshifted = shift_mean(moments, -offset)
        if self._has_unperturbed_branch:
            unshifted = _select_row(predictions, -1)
        shifted, ahead, behind = self._split_sides(predictions, unshifted)
        jacobian = Moments(*map(unravel, self.jacobian(draws.directions, ahead, behind)))
        evaluations = PerturbationEvaluations(
            draws, shift_mean(shifted, offset), shift_mean(unshifted, offset)
        )
        return state, Estimate(moments, jacobian, evaluations)

    def draw_perturbations(
        self,
        problem: Problem,
        policy: ParametricPolicy,
        parameter_count: int,
        key: Array,
        iteration: ArrayLike,
    ) -> PerturbationDraws:
        """Draw the randomness of one estimate.

        Args:
          problem: The problem to train on.
          policy: The parametric policy.
          parameter_count: The total number of scalars in θ.
          key: This iteration's PRNG key.
          iteration: The zero-based iteration index, which selects the rows of a Hadamard matrix.

        Returns:
          The directions, shape [directions, parameter_count], and the rollouts' common noise.
        """
        direction_key, noise_key, start_key = jax.random.split(key, 3)
        shape = (self.directions, parameter_count)
        if self.distribution == "hadamard":
            directions = self._compute_hadamard_rows(parameter_count, iteration)
        elif self.distribution == "gaussian":
            directions = jax.random.normal(direction_key, shape)
        else:
            directions = sample_rademacher(direction_key, shape)
        noise = self._draw_noise(problem, policy, noise_key)
        start_observations = sample_start_observations(problem, start_key)
        return PerturbationDraws(directions, directions, noise, start_observations)

    def compute_offsets(self, shifts: Directions) -> Float[Array, "perturbed_rollouts parameters"]:
        """Compute the vectors that the perturbed rollouts add to the flattened θ.

        Args:
          shifts: The directions Δ, shape [directions, parameters].

        Returns:
          The rows βΔ, then the rows −βΔ if `two_sided` is set, then a row of zeros if there is an
          unperturbed branch; shape [perturbed_rollouts, parameters].
        """
        blocks = [shifts]
        if self.two_sided:
            blocks.append(-shifts)
        if self._has_unperturbed_branch:
            blocks.append(0 * shifts[:1])
        return self.size * jnp.concatenate(blocks)

    def jacobian(self, directions: Directions, ahead: Moments, behind: Moments) -> Moments:
        """Estimate the gradients of the mean V and the variance Λ by finite differences.

        With the differences dV of the mean and dU of the second moment, ∇V ≈ Δ dV / β and
        ∇Λ ≈ Δ (dU − 2V dV) / β, averaged over Δ. For SPSA's Δ = ±1, Δ equals 1 / Δ.

        Args:
          directions: The directions Δ, shape [directions, parameters].
          ahead: The moments for θ + βΔ, shape [directions].
          behind: If `two_sided` is set, the moments for θ − βΔ, shape [directions]. Otherwise the
            moments for θ, as scalars.

        Returns:
          ∇V and ∇Λ, shape [parameters].
        """
        mean_difference = ahead.mean - behind.mean
        variance_difference = ahead.variance - behind.variance
        # This is dU − 2V dV without computing U. For a two-sided difference V is the midpoint of
        # the two means, and for a one-sided difference it is the mean for θ.
        if self.two_sided:
            differences = Moments(mean_difference / 2, variance_difference / 2)
        else:
            differences = Moments(mean_difference, variance_difference + mean_difference**2)
        return jax.tree.map(
            lambda difference: jnp.mean(difference[:, None] * directions, axis=0) / self.size,
            differences,
        )

    def _advance_nominal(
        self, rollouts: CommonRollouts, params: Params, iteration: ArrayLike
    ) -> tuple[PerturbationState, Moments]:
        """Simulate θ, and return the next state and the estimated moments of the return."""
        if self.branch:
            state, _ = rollouts.advance_nominal(params, self.restart_rate, self.centre, iteration)
            assert state.statistics is not None
            return state, state.statistics.moments
        state = rollouts.state
        step_sizes = jnp.full(self.step_count, rollouts.critic.step(iteration))
        batched_params, states = replicate_tree((params, state.nominal), 1)
        nominal, prediction = _select_row(
            rollouts.train_critics(batched_params, states, step_sizes), 0
        )
        return state._replace(nominal=nominal), shift_mean(prediction, state.return_offset)

    def _split_sides(self, perturbed: Moments, unshifted: Moments) -> tuple[Moments, ...]:
        """Return the shifted rollouts' values by side, and the two terms of the difference."""
        shifted = jax.tree.map(
            lambda leaf: leaf[: self._shifted_rollout_count].reshape(
                -1, self.directions, *leaf.shape[1:]
            ),
            perturbed,
        )
        behind = _select_row(shifted, -1) if self.two_sided else unshifted
        return shifted, _select_row(shifted, 0), behind

    def _estimate_locally(
        self,
        problem: Problem,
        policy: ParametricPolicy,
        critic: VarianceCritic,
        params: Table,
        carried: PerturbationState,
        key: Array,
        iteration: ArrayLike,
    ) -> tuple[PerturbationState, Estimate]:
        """Estimate the Jacobian of a table from the branches' per-state sums of TD errors.

        In a lazy table, only the states that the nominal rollout visits are perturbed.
        """
        state_count, action_count = jnp.shape(problem.action_mask)
        row_count = count_rows(params, self.step_count, state_count)
        draws = self.draw_perturbations(problem, policy, row_count * action_count, key, iteration)
        rollouts = CommonRollouts(
            problem, policy, critic, carried, draws.noise, draws.start_observations
        )
        state, rows = rollouts.advance_nominal(params, self.restart_rate, self.centre, iteration)
        assert rows is not None
        assert state.statistics is not None
        offsets = self.compute_offsets(draws.shifts).reshape(-1, row_count, action_count)
        error_sums = rollouts.sum_branch_errors(params, offsets, rows)
        _, ahead, behind = self._split_sides(error_sums, _select_row(error_sums, -1))
        distance = 2 * self.size if self.two_sided else self.size
        occupancies = rows.take(state.occupancies)
        visit_counts = state.statistics.episode_count * occupancies.mean_weights
        error_slopes = jax.tree.map(lambda a, b: (a - b) / (distance * visit_counts), ahead, behind)
        tables = materialize(draws.directions).reshape(self.directions, row_count, action_count)

        def average_directions(slopes: Array) -> Array:
            return sum_leading_axis(materialize(slopes)[..., None] * tables) / self.directions

        jacobian = jax.tree.map(average_directions, occupancies.weight_errors(error_slopes))
        return state, Estimate(state.statistics.moments, jacobian, rows)

    @property
    def _shifted_rollout_count(self) -> int:
        return 2 * self.directions if self.two_sided else self.directions

    @property
    def _has_unperturbed_branch(self) -> bool:
        # A one-sided branch is compared with a branch of θ, whose critic has the same step sizes.
        return self.branch and not self.two_sided

    def _compute_hadamard_rows(self, parameter_count: int, iteration: ArrayLike) -> Directions:
        """Compute this iteration's rows of Sylvester's matrix, H[i, j] = (−1)^popcount(i & j)."""
        order = 2 ** (parameter_count - 1).bit_length()
        row_offset = jnp.asarray(iteration, INDEX_DTYPE) * self.directions
        rows = row_offset + jnp.arange(self.directions, dtype=INDEX_DTYPE)
        # Adding `order` to the column index negates every other cycle of `order` rows, which
        # cancels the bias of a one-sided difference.
        common_bits = rows[:, None] & (order + jnp.arange(parameter_count, dtype=INDEX_DTYPE))
        return 1 - 2 * (lax.population_count(common_bits) % 2).astype(float)

    def _draw_noise(self, problem: Problem, policy: ParametricPolicy, key: Array) -> RolloutNoise:
        length = self.step_count
        probability = rollout.compute_restart_probability(problem, self.restart_rate, length)
        return rollout.draw_noise(problem, policy, key, length, probability)


def _select_row(tree: T, index: int) -> T:
    return jax.tree.map(lambda leaf: leaf[index], tree)
