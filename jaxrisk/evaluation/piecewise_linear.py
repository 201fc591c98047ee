"""Piecewise linear upper bounds on a fixed set of nodes, and the operations that preserve them.

A function is stored as its values at the nodes. It is interpolated linearly in the *cells* between
them, and extrapolated linearly beyond them. A shift or a convolution moves the kinks of a function
off the nodes, so interpolating the result could fall below it. Only concave kinks can cause that,
so they are tracked separately, and `raise_chords` adds a bound on their effect.
"""

import math
from typing import Self

import numpy as np
from scipy.special import ndtr

from jaxrisk.evaluation.atoms import Grid

CORE_WIDTH = 6.0
"""The dense nodes extend this many grid scales to either side of the center."""
OUTER_GROWTH = 1.5
"""Beyond the dense nodes, the distance from the center grows by at most this factor per node."""
WIDENING_RATE = 100
"""That factor's logarithm grows per node by this fraction, over the number of dense nodes."""
RELATIVE_ROUNDING = 1e-13
"""Bounds the relative rounding error of one operation on a function."""


class LinearMesh:
    """The nodes of a family of piecewise linear functions.

    Attributes:
      nodes: The nodes in ascending order, with shape [nodes].
      widths: The width of each cell, with shape [nodes − 1, 1].
      midpoints: The midpoint of each cell, with shape [nodes − 1].
    """

    def __init__(self, nodes: np.ndarray) -> None:
        self.nodes = nodes
        self.widths = np.diff(nodes)[:, None]
        self.midpoints = (nodes[:-1] + nodes[1:]) / 2

    @classmethod
    def from_grid(cls, grid: Grid, core_count: int, radius: float) -> Self:
        """Return about `core_count` dense nodes, and outer ones that cover center ± `radius`."""
        core = np.sinh(np.linspace(0, math.asinh(CORE_WIDTH), core_count // 2))
        # The cells widen gradually, since `raise_chords` turns an abrupt change into large kinks.
        upper_half = list(core)
        log_growth = math.log(core[-1] / core[-2])
        while upper_half[-2] < max(radius / grid.scale, CORE_WIDTH):
            log_growth = min(log_growth * (1 + WIDENING_RATE / core_count), math.log(OUTER_GROWTH))
            upper_half.append(upper_half[-1] * math.exp(log_growth))
        return cls(grid.center + grid.scale * np.append(np.negative(upper_half[:0:-1]), upper_half))

    def find_cells(self, points: np.ndarray) -> np.ndarray:
        """Return the cell that contains each point. The outermost cells are unbounded."""
        return self.nodes[1:-1].searchsorted(points, side="right")

    def extract_concave(self, functions: np.ndarray) -> np.ndarray:
        """Return functions that have only the concave kinks of `functions` [batch, nodes, columns].

        The kinks are integrated outward from the middle node, so that large values at the outer
        nodes cause no cancellation.
        """
        kinks = np.minimum(np.diff(np.diff(functions, axis=1) / self.widths, axis=1), 0)
        middle = len(self.nodes) // 2
        concave = np.zeros_like(functions)
        right = kinks[:, middle - 1 :].cumsum(axis=1) * self.widths[middle:]
        right.cumsum(axis=1, out=concave[:, middle + 1 :])
        left = kinks[:, middle - 2 :: -1].cumsum(axis=1) * self.widths[middle - 2 :: -1]
        left.cumsum(axis=1, out=concave[:, middle - 2 :: -1])
        return concave

    def convolve_gaussian(self, functions: np.ndarray, std: float) -> np.ndarray:
        """Bound E f(x + `std` · Z) above as a function of x, where Z is standard normal.

        The functions f are given by `functions`, with shape [batch, nodes, columns].
        """
        node_count = len(self.nodes)
        by_node = functions.swapaxes(0, 1).reshape(node_count, -1)
        concave = self.extract_concave(by_node[None])[0]
        node_weights = self._build_gaussian_weights(self.nodes, std)
        midpoint_weights = self._build_gaussian_weights(self.midpoints, std)
        bounds = raise_chords(
            node_weights @ by_node,
            node_weights @ concave,
            midpoint_weights @ concave,
            is_cell=np.ones(node_count - 1, bool),
        )
        return bounds.reshape(node_count, len(functions), -1).swapaxes(0, 1)

    def _build_gaussian_weights(self, points: np.ndarray, std: float) -> np.ndarray:
        """Return the expected interpolation weights [points, nodes] of `points` plus noise."""
        z = (np.r_[-np.inf, self.nodes[1:-1], np.inf] - points[:, None]) / std
        # The normal CDF is more accurate in its lower tail.
        mass = np.where(z[:, :-1] > 0, -np.diff(ndtr(-z)), np.diff(ndtr(z)))
        upper = mass * (points[:, None] - self.nodes[:-1])
        upper -= std * np.diff(np.exp(-(z**2) / 2)) / math.sqrt(2 * math.pi)
        upper /= self.widths[:, 0]
        weights = np.pad(mass - upper, ((0, 0), (0, 1))) + np.pad(upper, ((0, 0), (1, 0)))
        return np.where(np.abs(weights) > 1e-200, weights, 0)  # Subnormal numbers are slow.


def raise_chords(
    values: np.ndarray, concave: np.ndarray, midpoint_concave: np.ndarray, is_cell: np.ndarray
) -> np.ndarray:
    """Raise a function's values at consecutive nodes until their chords lie above the function.

    Only the concave term can exceed a chord, and by at most twice its excess at the midpoint.

    Args:
      values: The function at the nodes, with shape [nodes, columns].
      concave: Its concave term at the nodes, which is nonpositive.
      midpoint_concave: Its concave term between consecutive nodes, with shape [nodes − 1, columns].
      is_cell: Whether a node and the next one are the ends of a cell, with shape [nodes − 1].
    """
    gaps = np.zeros((len(values) + 1, values.shape[1]))
    gaps[1:-1] = 2 * midpoint_concave - concave[:-1] - concave[1:]
    gaps[1:-1][~is_cell] = 0
    return values + np.maximum(gaps[:-1], gaps[1:]) + RELATIVE_ROUNDING * (np.abs(values) - concave)
