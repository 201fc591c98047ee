"""Newton steps with a Hessian estimated from simultaneous perturbations."""

from typing import Annotated, Literal

import jax
import jax.numpy as jnp
import optax
from annotated_types import Gt, Le
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Float

from jaxrisk.backends.random import sample_rademacher
from jaxrisk.backends.scan import serialize_vmap_on_cpu
from jaxrisk.core.errors import InputError
from jaxrisk.core.precision import matmul
from jaxrisk.core.schedules import Schedule
from jaxrisk.core.struct import pytree_dataclass, static_field
from jaxrisk.core.types import Params
from jaxrisk.critics.variance import VarianceCritic
from jaxrisk.envs.protocol import Problem
from jaxrisk.estimators.base import Estimate
from jaxrisk.estimators.perturbation import (
    Perturbation,
    PerturbationDraws,
    PerturbationEvaluations,
)
from jaxrisk.estimators.perturbed_rollouts import PerturbationState
from jaxrisk.objectives import Objective
from jaxrisk.policies.protocol import ParametricPolicy

MAX_PARAMETERS = 512
"""Every iteration diagonalizes the Hessian, at a cost that is cubic in the parameter count."""

Hessian = Float[Array, "parameters parameters"]


@pytree_dataclass
class NewtonEstimator(Perturbation):
    """Multiplies the perturbation gradient by H⁻¹ (Prashanth and Ghavamzadeh 2016).

    H estimates the Hessian of the Lagrangian in the policy's parameters θ. Let dL be the change in
    the Lagrangian under a perturbation of size β in the random direction Δ. For Gaussian Δ, H is a
    running average of (ΔΔᵀ − I) dL / β². For Δ = ±1, θ is perturbed by β(Δ + Δ̂) with an independent
    Δ̂ = ±1, and H is a running average of ΔΔ̂ᵀ dL / β².

    Attributes:
      hessian_step: The step-size schedule of the running average.
      floor: The eigenvalues of H are replaced by their absolute values, and raised to at least this
        fraction of the largest. The Hessian of a softmax is singular, and the small eigenvalues of
        its estimate are dominated by noise.
    """

    hessian_step: Schedule = Schedule(1.0, exponent=0.7, delay=1.0)
    floor: Annotated[float, Gt(0), Le(1)] = 0.3
    local: Literal[False] = static_field(default=False)

    unused_fields = ("local",)  # The Hessian needs differences at the initial state.

    @property
    def fast_schedules(self) -> dict[str, Schedule]:
        """The step-size schedule of the Hessian."""
        return {"gradient.hessian_step": self.hessian_step}

    def check_problem(self, problem: Problem, parameter_count: int) -> None:
        """Also raise `InputError` if `parameter_count` exceeds `MAX_PARAMETERS`."""
        super().check_problem(problem, parameter_count)
        if parameter_count > MAX_PARAMETERS:
            raise InputError(
                f"the Newton methods support at most {MAX_PARAMETERS} policy parameters, but the "
                f"policy has {parameter_count:,} parameters; use spsa, sf or score"
            )

    def estimate_run_bytes(self, pair_count: int, parameter_count: int) -> int:
        """Estimate the memory of one run, including the Hessian and its eigendecomposition."""
        # A rough allowance of 32 bytes (8 float32 values) per entry of the Hessian.
        return super().estimate_run_bytes(pair_count, parameter_count) + 32 * parameter_count**2

    def init(
        self,
        problem: Problem,
        policy: ParametricPolicy,
        critic: VarianceCritic,
        params: Params,
        key: Array,
    ) -> PerturbationState:
        """Create the state, with a Hessian of zeros; see `Perturbation.init`."""
        parameter_count = optax.tree.size(params)
        hessian = jnp.zeros((parameter_count, parameter_count))
        return super().init(problem, policy, critic, params, key)._replace(hessian=hessian)

    def draw_perturbations(
        self,
        problem: Problem,
        policy: ParametricPolicy,
        parameter_count: int,
        key: Array,
        iteration: ArrayLike,
    ) -> PerturbationDraws:
        """Draw the randomness of one estimate, with the shifts Δ + Δ̂ unless Δ is Gaussian."""
        key, second_key = jax.random.split(key)
        draws = super().draw_perturbations(problem, policy, parameter_count, key, iteration)
        if self.distribution == "gaussian":
            return draws
        second_directions = sample_rademacher(second_key, (self.directions, parameter_count))
        return draws._replace(shifts=draws.directions + second_directions)

    def direction(
        self,
        carried: PerturbationState,
        estimate: Estimate,
        risk: Objective,
        price: Array,
        iteration: ArrayLike,
    ) -> tuple[PerturbationState, Params]:
        """Update the Hessian, and compute the Newton step; see `Estimator.direction`."""
        assert carried.hessian is not None
        _, gradient = super().direction(carried, estimate, risk, price, iteration)
        sample = self.estimate_hessian(estimate.auxiliary, risk, price)
        hessian = carried.hessian + self.hessian_step(iteration) * (sample - carried.hessian)
        flat_gradient, unravel = ravel_pytree(gradient)
        newton_step = serialize_vmap_on_cpu(_solve_with_eigenvalue_floor)(
            hessian, self.floor, flat_gradient
        )
        return carried._replace(hessian=hessian), unravel(newton_step)

    def estimate_hessian(
        self, evaluations: PerturbationEvaluations, risk: Objective, multiplier: Array
    ) -> Hessian:
        """Estimate the Lagrangian's Hessian in the flattened θ from one iteration's evaluations."""
        draws, shifted_moments, unshifted_moments = evaluations
        shifted_lagrangians = Objective.compute_lagrangian(risk, multiplier, shifted_moments).mean(
            axis=0
        )
        differences = shifted_lagrangians - Objective.compute_lagrangian(
            risk, multiplier, unshifted_moments
        )
        weights = differences / (self.size**2 * self.directions)
        weighted_directions = weights * draws.directions.T
        if self.distribution == "gaussian":
            outer_products = matmul(weighted_directions, draws.directions)
            return outer_products - weights.sum() * jnp.eye(len(weighted_directions))
        outer_products = matmul(weighted_directions, draws.shifts - draws.directions)
        return (outer_products + outer_products.T) / 2

    @property
    def _has_unperturbed_branch(self) -> bool:
        # A second difference needs the value for θ even if it is two-sided.
        return self.branch


def _solve_with_eigenvalue_floor(hessian: Hessian, floor: ArrayLike, gradient: Array) -> Array:
    eigenvalues, eigenvectors = jnp.linalg.eigh(hessian)
    magnitudes = jnp.maximum(jnp.abs(eigenvalues), floor * jnp.abs(eigenvalues).max())
    coordinates = matmul(gradient, eigenvectors) / jnp.where(magnitudes > 0, magnitudes, 1)
    return matmul(eigenvectors, coordinates)
