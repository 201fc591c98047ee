"""Interval bounds that follow from convexity: Jensen gaps, slopes, and concave maxima."""

from typing import NamedTuple

import numpy as np


class Bounds(NamedTuple):
    """Elementwise lower and upper bounds."""

    low: np.ndarray
    high: np.ndarray


@np.errstate(invalid="ignore")
def bound_jensen_gap(distance: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Bound E max(d + R, 0) − max(d, 0) above, for d = `distance` (Scarf 1958).

    The bound holds for every random variable R with mean 0 and the given `variance`.
    """
    denominator = 2 * (np.sqrt(variance + distance**2) + np.abs(distance))
    return np.where(variance > 0, variance / denominator, 0)


@np.errstate(divide="ignore", invalid="ignore")
def bound_chord_slopes(points: np.ndarray, bounds: Bounds) -> tuple[np.ndarray, np.ndarray]:
    """Bound the slopes of a convex function that lies within `bounds` at the ascending `points`.

    Returns:
      For each point, a lower bound on the left derivative and an upper bound on the right one.
    """
    distance = points[None, :] - points[:, None]
    slopes = (bounds.high[None, :] - bounds.low[:, None]) / distance
    left = np.fmax.reduce(slopes, axis=1, where=distance < 0, initial=-np.inf)
    right = np.fmin.reduce(slopes, axis=1, where=distance > 0, initial=np.inf)
    return left, right


@np.errstate(invalid="ignore")
def bound_concave_maximum(points: np.ndarray, bounds: Bounds, minimum: float = -np.inf) -> float:
    """Bound the maximum on [`minimum`, ∞) of a concave function within `bounds` at `points`."""
    left, right = bound_chord_slopes(points, Bounds(-bounds.high, -bounds.low))
    widths = np.diff(points, prepend=minimum, append=np.inf)
    # Between two points, the function lies below the slope bound's line through either one.
    from_left = bounds.high + np.where(left >= 0, 0, -left * widths[1:])
    from_right = bounds.high + np.where(right <= 0, 0, right * widths[:-1])
    by_interval = np.fmin(np.append(np.inf, from_left), np.append(from_right, np.inf))
    return float(np.nan_to_num(by_interval, nan=np.inf, posinf=np.inf, neginf=-np.inf).max())
