"""Golden-section search for the maximum of a unimodal function (Kiefer 1953).

Planning and evaluation use it to maximize EVaR's objective over the log temperature −log β, where β
is the risk aversion.
"""

import math
from collections.abc import Callable

INVERSE_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


def maximize_unimodal(
    objective: Callable[[float], float],
    low: float,
    high: float,
    step_count: int,
    initial: float | None = None,
) -> float:
    """Return the best point that a golden-section search of [`low`, `high`] evaluates.

    The search only compares values, so `objective` may return −∞. A tie goes to the larger point,
    since EVaR's objective is flat or −∞ at low temperatures.

    Args:
      objective: The function to maximize. It is called `step_count` + 1 times.
      low: The lower end of the interval.
      high: The upper end of the interval.
      step_count: The number of steps. A step shrinks the interval by a factor of about 0.618.
      initial: The first point to evaluate. If None, it is the interval's golden section.
    """
    best = low + INVERSE_GOLDEN_RATIO * (high - low) if initial is None else initial
    best_value = objective(best)
    for _ in range(step_count):
        longer_side = max(low - best, high - best, key=abs)
        candidate = best + (1 - INVERSE_GOLDEN_RATIO) * longer_side
        candidate_value = objective(candidate)
        if (candidate_value, candidate) > (best_value, best):
            rejected = best
            best = candidate
            best_value = candidate_value
        else:
            rejected = candidate
        if rejected < best:
            low = rejected
        else:
            high = rejected
    return best
