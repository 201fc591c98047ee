"""Construction of a `TabularMDP` from dense or sparse transition and reward arrays.

In shapes, S is the number of states, A of actions, and L of listed state-action pairs.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from jaxrisk.core.cost_names import key_by_cost_name
from jaxrisk.core.errors import InputError
from jaxrisk.core.settings import validate_value
from jaxrisk.envs.labels import Labels
from jaxrisk.envs.outcomes import check_table_size, from_outcomes
from jaxrisk.envs.tabular import TabularMDP

DenseOrSparse: TypeAlias = Any
"""A dense array, a SciPy sparse array, or a sequence of matrices of either type."""
Shape: TypeAlias = tuple[int, ...]

AxisOrder = Literal["action-first", "state-first", "action-last"]
LAYOUTS = {"action-first": "(A, S, S)", "state-first": "(S, A, S)", "action-last": "(S, S, A)"}
_STATE_AXES = {"action-first": (1, 2), "state-first": (0, 2), "action-last": (0, 1)}


def from_arrays(
    transitions: DenseOrSparse,
    rewards: DenseOrSparse,
    *,
    discount: float,
    start: ArrayLike = 0,
    axis_order: AxisOrder | None = None,
    s_indices: ArrayLike | None = None,
    a_indices: ArrayLike | None = None,
    costs: Mapping[str, DenseOrSparse] | DenseOrSparse = None,
) -> TabularMDP:
    """Build a tabular MDP with S states and A actions from transition and reward arrays.

    Sparse transition matrices are never converted to dense arrays.

    Args:
      transitions: The transition probabilities, in one of four layouts: [A, S, S] or a list of A
        sparse matrices, as in pymdptoolbox; [S, A, S], as in QuantEcon; [S, S, A], as in R's
        MDPtoolbox; or QuantEcon's [L, S], with one row for each of L state-action pairs.
      rewards: The rewards, of shape [S, A] or [S], or with the shape of `transitions`. For the
        [L, S] layout, of shape [L] or [L, S]. A reward of −inf makes its action unavailable.
      discount: The discount factor, in [0, 1].
      start: The index of the initial state, or the initial state distribution, shape [S].
      axis_order: "action-first", "state-first" or "action-last". It is required only if S = A, when
        the shape of `transitions` is ambiguous.
      s_indices: For the [L, S] layout, the state index of every row, shape [L].
      a_indices: For the [L, S] layout, the action index of every row, shape [L].
      costs: Cost arrays by name, or one array, which is named "cost". Each has one of the shapes
        that `rewards` may have.

    Returns:
      The MDP, with one outcome for every nonzero probability of an available action.

    Raises:
      InputError: If a shape is ambiguous or matches no layout, a value is out of range, the
        probabilities of an available action do not sum to 1, or a state has no available action.
    """
    from scipy import sparse  # Deferred, because SciPy is slow to import.

    if axis_order is not None:
        axis_order = validate_value("axis_order", AxisOrder, axis_order)
    costs = key_by_cost_name(costs)
    transition_rows, shape = _flatten_to_rows("transitions", transitions)
    if s_indices is not None and a_indices is not None and len(shape) == 2:
        row_state, row_action = _validate_row_indices(s_indices, a_indices, shape)
        action_count = int(np.nan_to_num(row_action.max(), posinf=0)) + 1
    else:
        layout = _find_axis_order(shape, axis_order, _is_sparse_sequence(transitions))
        if layout == "action-last":

            def move_action_axis(name: str, values: DenseOrSparse) -> DenseOrSparse:
                if np.shape(values) != shape:
                    return values
                return np.moveaxis(_convert_to_dense(name, values), -1, 0)

            return from_arrays(
                np.moveaxis(_convert_to_dense("transitions", transitions), -1, 0),
                move_action_axis("rewards", rewards),
                discount=discount,
                start=start,
                axis_order="action-first",
                costs={name: move_action_axis(name, cost) for name, cost in costs.items()},
            )
        leading_indices = np.indices(shape[:2]).reshape(2, -1)
        action_axis = 0 if layout == "action-first" else 1
        row_state = leading_indices[1 - action_axis]
        row_action = leading_indices[action_axis]
        action_count = shape[action_axis]
    state_count = shape[-1]
    check_table_size(state_count, action_count)

    entries = sparse.coo_array(transition_rows)
    # An all-zero row gets one outcome of probability 0, so that it is reported and not dropped.
    zero_rows = np.setdiff1d(np.arange(len(row_state)), entries.row)
    row = np.append(entries.row, zero_rows)
    next_state = np.append(entries.col, np.zeros_like(zero_rows))
    probability = np.append(entries.data, np.zeros(len(zero_rows)))
    state = row_state[row]
    action = row_action[row]

    def read_signal(name: str, values: DenseOrSparse) -> np.ndarray:
        """Return the rewards or the costs `values` for every outcome."""
        rows, actual_shape = _flatten_to_rows(name, values)
        if actual_shape == shape:
            return rows[row, next_state]
        if len(shape) == 2 and actual_shape == shape[:1]:
            return rows[0, row]
        if len(shape) == 3 and actual_shape in ((state_count, action_count), (state_count,)):
            table = rows if isinstance(rows, np.ndarray) else rows.toarray()
            table = np.broadcast_to(table.reshape(state_count, -1), (state_count, action_count))
            return table[state, action]
        expected = (
            shape[:1] if len(shape) == 2 else f"{(state_count, action_count)}, {(state_count,)}"
        )
        raise InputError(f"{name} need the shape {expected} or {shape}; got {actual_shape}")

    reward = read_signal("rewards", rewards)
    is_available = ~np.isin(row, row[reward == -np.inf])
    _check_available_rows(row_state, row_action, row[is_available], zero_rows)
    columns = (column[is_available] for column in (state, action, next_state, probability, reward))
    costs = {
        name: read_signal(f"the costs {name}", cost)[is_available] for name, cost in costs.items()
    }
    labels = Labels.from_counts(state_count, action_count)
    return from_outcomes(*columns, discount=discount, start=start, labels=labels, costs=costs)


def _validate_row_indices(
    s_indices: ArrayLike, a_indices: ArrayLike, shape: Shape
) -> tuple[np.ndarray, np.ndarray]:
    """Return the state and the action of every row of a transition matrix of shape [L, S]."""
    row_count, state_count = shape
    row_state = _convert_to_dense("s_indices", s_indices)
    row_action = _convert_to_dense("a_indices", a_indices)
    if not row_state.shape == row_action.shape == (row_count,):
        raise InputError(
            f"s_indices and a_indices must have one entry per row of transitions, shape "
            f"{(row_count,)}; got {row_state.shape} and {row_action.shape}"
        )
    if row_state.max() >= state_count:
        raise InputError(
            f"s_indices contains {row_state.max():g}, but transitions has {state_count} columns; "
            "indices start at 0, so subtract 1 from s_indices and a_indices if they start at 1"
        )
    return row_state, row_action


def _check_available_rows(
    row_state: np.ndarray, row_action: np.ndarray, available_rows: np.ndarray, zero_rows: np.ndarray
) -> None:
    """Raise `InputError` if a state has no available action, or an available row is all zeros."""
    states_without_actions = np.setdiff1d(row_state, row_state[available_rows])
    if len(states_without_actions):
        raise InputError(
            f"every action of state {states_without_actions[0]:g} has the reward −inf; allow one, "
            "or make the state terminal with a self-loop of reward 0"
        )
    invalid_rows = np.intersect1d(zero_rows, available_rows)
    if len(invalid_rows):
        row = invalid_rows[0]
        raise InputError(
            f"the probabilities of state {row_state[row]:g}, action {row_action[row]:g} sum to 0, "
            "not 1; give the reward −inf to forbid that action, or make the state terminal with a "
            "self-loop of probability 1 and reward 0"
        )


def _find_axis_order(shape: Shape, axis_order: AxisOrder | None, is_sparse_sequence: bool) -> str:
    """Return the key of `LAYOUTS` that matches `shape` and, if it is not None, `axis_order`."""
    candidates = [
        layout
        for layout, (state_axis, next_state_axis) in _STATE_AXES.items()
        if len(shape) == 3 and shape[state_axis] == shape[next_state_axis]
    ]
    if axis_order is None and is_sparse_sequence:
        axis_order = "action-first"
    all_layouts = " or ".join(LAYOUTS.values())
    if not candidates or (axis_order and axis_order not in candidates):
        expected = LAYOUTS[axis_order] if axis_order else all_layouts
        raise InputError(
            f"transitions need the shape {expected}, or (L, S) with s_indices and a_indices; "
            f"got {shape}"
        )
    if axis_order is None and len(candidates) > 1 and shape[0] > 1:
        raise InputError(
            f"transitions of shape {shape} could be {all_layouts}; set axis_order to "
            f"{' or '.join(LAYOUTS)}"
        )
    return axis_order or candidates[0]


def _flatten_to_rows(name: str, values: DenseOrSparse) -> tuple[DenseOrSparse, Shape]:
    """Merge all axes but the last, and return the resulting matrix and the original shape."""
    from scipy import sparse

    if _is_sparse_sequence(values):
        shapes = {np.shape(matrix) for matrix in values}
        if len(shapes) > 1:
            raise InputError(f"the matrices in {name} must have one shape; got {sorted(shapes)}")
        return sparse.csr_array(sparse.vstack(list(values))), (len(values), *shapes.pop())
    if sparse.issparse(values):
        array: DenseOrSparse = values
        return sparse.csr_array(array.reshape((-1, array.shape[-1]))), array.shape
    array = _convert_to_dense(name, values)
    return array.reshape(-1, array.shape[-1]), array.shape


def _convert_to_dense(name: str, values: DenseOrSparse) -> np.ndarray:
    try:
        array = np.asarray(list(values) if _is_object_array(values) else values, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of numbers: {error}") from None
    if array.ndim == 0 or array.size == 0:
        raise InputError(f"{name} must be a non-empty array of numbers; got shape {array.shape}")
    return array


def _is_sparse_sequence(values: DenseOrSparse) -> bool:
    from scipy import sparse

    is_sequence = isinstance(values, Sequence) or _is_object_array(values)
    return is_sequence and any(map(sparse.issparse, values))


def _is_object_array(values: DenseOrSparse) -> bool:
    """Return whether `values` has dtype object, which pymdptoolbox uses for a list of matrices."""
    return isinstance(values, np.ndarray) and values.dtype == object
