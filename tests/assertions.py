"""Statistical and compilation assertions that several test modules use."""

import re

import jax
import numpy as np

MAX_STANDARD_ERRORS = 4.5
"""A sample mean may differ from its expectation by this many standard errors."""


def assert_mean_close(samples, expected, bias=0.0):
    """Assert that the mean over axis 0 is `expected`, within the sampling error plus `bias`."""
    samples = np.asarray(samples, float)
    mean = samples.mean(axis=0)
    standard_error = samples.std(axis=0, ddof=1) / np.sqrt(len(samples))
    tolerance = MAX_STANDARD_ERRORS * standard_error + bias
    assert (np.abs(mean - expected) <= tolerance).all(), (mean, expected, standard_error)


def assert_gradient_close(samples, exact, bias=0.0):
    """Assert that gradient estimates of shape [runs, iterations, ...] have the mean `exact`.

    `bias` is relative to the largest magnitude in `exact`. The samples must be precise enough to
    detect an error of a third of that magnitude.
    """
    run_means = np.mean(samples, axis=1)
    scale = np.abs(exact).max()
    assert_mean_close(run_means, exact, bias * scale)
    assert MAX_STANDARD_ERRORS * run_means.std(axis=0).max() / len(run_means) ** 0.5 < scale / 3


def assert_lowers_for_cuda(jitted, *arguments):
    """Assert that `jitted` lowers for CUDA with a while loop, no host callback and no float64."""
    mlir_module = jax.export.export(jitted, platforms=["cuda"])(*arguments).mlir_module()
    assert "stablehlo.while" in mlir_module
    assert not re.search(r"custom_call @\w*callback|xf64", mlir_module)
