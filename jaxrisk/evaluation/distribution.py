"""Evaluates a user's policy on a model, a problem or a log."""

from jaxrisk.core.devices import prefer_host
from jaxrisk.core.ranges import Seed
from jaxrisk.core.settings import validate_value
from jaxrisk.envs.log import TransitionLog, get_structure
from jaxrisk.envs.model import Model
from jaxrisk.envs.posterior import ModelPosterior
from jaxrisk.envs.protocol import Problem, check_has_return
from jaxrisk.evaluation.evaluate import PolicyEvaluation, UserPolicy, validate_policy
from jaxrisk.evaluation.logs import LogEvaluation
from jaxrisk.evaluation.returns import ReturnDistribution


@prefer_host()
def distribution(
    model: Model | Problem | TransitionLog, policy: UserPolicy = None, *, seed: int = 0
) -> ReturnDistribution:
    """Return the distribution of a policy's return.

    Args:
      model: A model, a problem or a log, with a discount or a horizon.
      policy: A trained policy, a function `policy(state, key, time=0, earned=0.0)` that JAX can
        trace, or action probabilities of shape [states, actions]. By default, the uniform policy.
      seed: The seed of the Monte Carlo sample, if the model is a simulator, a log or very large.

    Returns:
      The distribution. Its `measures` have guaranteed bounds for a known model, and 95% intervals
      for a sample or a log.

    Raises:
      InputError: If `policy` does not fit `model`, the problem uses the average reward, or the
        return does not converge.
    """
    check_has_return(get_structure(model).problem)
    return build_evaluation(model, policy, seed).distribution


def build_evaluation(
    model: Model | Problem | TransitionLog, policy: UserPolicy, seed: int
) -> PolicyEvaluation:
    """Validate a user's arguments, and return the evaluation, which computes on demand."""
    structure = get_structure(model)
    trained_policy = validate_policy(structure, policy)
    seed = validate_value("seed", Seed, seed)
    if not isinstance(model, TransitionLog):
        return PolicyEvaluation(structure, trained_policy, seed=seed)
    posterior = ModelPosterior(model, seed)
    return LogEvaluation(posterior.estimate, trained_policy, seed=seed, posterior=posterior)
