"""Converts a network policy to ONNX, and checks the result."""

from collections.abc import Mapping

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

from jaxrisk.core.errors import InputError
from jaxrisk.policies.trained_network import TrainedNetworkPolicy

CHECK_BATCH_SIZE = 64
CHECK_TOLERANCE = 1e-3
MIN_AGREEMENT = 0.95
"""The fraction of the check's actions that must agree. Rounding may break a tie either way."""


@jax.enable_x64(False)
def convert_to_onnx(policy: TrainedNetworkPolicy) -> bytes:
    """Return a serialized model with the inputs of `policy.describe_inputs`, batched."""
    try:
        import onnxruntime
        from jax2onnx import to_onnx
    except ImportError:
        raise InputError("this needs jax2onnx: pip install 'jaxrisk[onnx]'") from None

    inputs = _sample_inputs(policy, policy.describe_inputs())

    def select_action(*arguments: jax.Array) -> jax.Array:
        with jax.ensure_compile_time_eval():  # The weights then become constants.
            return policy.act_on_features(**dict(zip(inputs, arguments, strict=True)))

    # jax2onnx replaces functions of jax.numpy while it traces, and some of its replacements are
    # wrong under vmap. A jaxpr that is traced beforehand holds only JAX's own primitives.
    jaxpr = jax.make_jaxpr(select_action)(*(batch[0] for batch in inputs.values()))
    select_actions = jax.vmap(lambda *arguments: jaxpr_as_fun(jaxpr)(*arguments)[0])
    expected = jax.jit(jax.vmap(select_action))(*inputs.values())
    try:
        content = to_onnx(
            select_actions,
            [("batch", *batch.shape[1:]) for batch in inputs.values()],
            model_name="policy",
            input_names=list(inputs),
            output_names=["action"],
        ).SerializeToString()
        (actions,) = onnxruntime.InferenceSession(content).run(None, inputs)
    except Exception as error:  # Neither library has a base class for its errors.
        raise InputError(f"jax2onnx cannot convert this network: {error}") from error
    tolerance = CHECK_TOLERANCE * np.std(expected, axis=0)
    if (
        actions.shape != expected.shape
        or np.isclose(actions, expected, atol=tolerance).mean() < MIN_AGREEMENT
    ):
        raise InputError("jax2onnx converted this network to a model that takes other actions")
    return content


def _sample_inputs(
    policy: TrainedNetworkPolicy, shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    simulator = policy.simulator
    inputs = {name: rng.normal(size=(CHECK_BATCH_SIZE, *shape)) for name, shape in shapes.items()}
    inputs["features"] = simulator.feature_offset + simulator.feature_scale * inputs["features"]
    inputs["time"] = rng.integers(simulator.horizon or 10, size=CHECK_BATCH_SIZE).astype(float)
    return {name: np.asarray(inputs[name], np.float32) for name in shapes}
