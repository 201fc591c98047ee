"""Breadth-first search over a list of directed edges."""

import numpy as np


def mark_reachable(
    tails: np.ndarray, heads: np.ndarray, sources: np.ndarray, node_count: int
) -> np.ndarray:
    """Return a mask of the nodes with a path from an index in `sources`, along tail → head."""
    from scipy import sparse  # Deferred, because SciPy is slow to import.

    # One search suffices, from an extra root node that has an edge to every source.
    root = node_count
    tails = np.append(tails, np.full(len(sources), root))
    heads = np.append(heads, sources)
    graph = sparse.csr_array((np.ones(len(tails)), (tails, heads)), shape=(root + 1, root + 1))
    visited = np.zeros(root + 1, bool)
    visited[sparse.csgraph.breadth_first_order(graph, root, return_predecessors=False)] = True
    return visited[:node_count]
