"""Access to only those rows of large tables that an iteration's rollouts visit.

A table has one row per state along its leading axis. Code that works on `rows.take(table)` is the
same for `AllRows` and for `VisitedRows`.
"""

from collections.abc import Callable
from typing import Any, Self, TypeAlias, TypeGuard

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, UInt32

from jaxrisk.backends.indexing import INDEX_DTYPE, read_row
from jaxrisk.core.struct import pytree_dataclass, static_field
from jaxrisk.core.types import ArrayTree

MAX_STATES_PER_VISIT = 4
"""With more states per visit than this, it is faster to compute rows only when they are visited."""


@pytree_dataclass
class LazyTable:
    """A table whose rows are computed when they are read, by `compute_row(index)`."""

    compute_row: Partial


Table: TypeAlias = Array | LazyTable


def has_sparse_visits(state_count: int, visit_count: float) -> bool:
    """Return whether `visit_count` visits touch so few states that tables should be lazy."""
    return state_count > MAX_STATES_PER_VISIT * visit_count


def is_lazy(table: object) -> TypeGuard[LazyTable]:
    """Return whether `table` is a `LazyTable`."""
    return isinstance(table, LazyTable)


def read_table_row(table: Table, index: Array) -> Array:
    """Return row `index` of an array or a lazy table."""
    return table.compute_row(index) if isinstance(table, LazyTable) else read_row(table, index)


def read_table_rows(table: Table, indices: Array) -> Array:
    """Return the rows `indices` of an array or a lazy table."""
    return jax.vmap(read_table_row, (None, 0))(table, indices)


def map_rows(function: Callable[..., Array], *tables: Table, lazy: bool) -> Table:
    """Return `function(*tables)`, as a `LazyTable` if `lazy` is true.

    `function` must compute each row of its result from the same row of `tables`.
    """
    if not lazy:
        return function(*tables)
    return LazyTable(Partial(_map_row, Partial(function), tables))


@pytree_dataclass
class AllRows:
    """Selects every one of `count` rows."""

    count: int = static_field()

    def locate(self, states: Array) -> Array:
        """Return the indices of `states` among the selected rows."""
        return states

    def take(self, tables: ArrayTree) -> ArrayTree:
        """Return the selected rows of every table in a pytree."""
        return tables

    def put(self, tables: ArrayTree, rows: ArrayTree) -> ArrayTree:
        """Return `tables` with the selected rows replaced by `rows`."""
        return rows

    def add(self, table: Any, rows: Array) -> Table:
        """Return `table` with `rows` added to the selected rows."""
        return table + rows


@pytree_dataclass
class VisitedRows:
    """Selects the rows of the visited states, with a fixed shape. It has the methods of `AllRows`.

    There is a slot for every visit, and a last one that all unvisited states share. A state's row
    is in the slot of its first visit. `put` discards the other slots.

    Attributes:
      states: The state in every slot. It is out of range for a slot to discard.
      slots: The slot of every state.
    """

    states: UInt32[Array, " slots"]
    slots: UInt32[Array, " states"]

    @classmethod
    def from_visits(cls, states: Array, state_count: int) -> Self:
        """Select the rows of `states`, which may repeat."""
        visits = jnp.arange(len(states), dtype=INDEX_DTYPE)
        slots = jnp.full(state_count, len(states), INDEX_DTYPE)
        slots = slots.at[states].min(visits, mode="promise_in_bounds")
        first_visits = jnp.where(read_table_rows(slots, states) == visits, states, state_count)
        return cls(jnp.append(first_visits, INDEX_DTYPE(state_count)), slots)

    @property
    def count(self) -> int:
        return len(self.states)

    def locate(self, states: Array) -> Array:
        return (read_table_rows if jnp.ndim(states) else read_row)(self.slots, states)

    def take(self, tables: ArrayTree) -> ArrayTree:
        def take_rows(table: Table) -> Table:
            # A scalar, such as an optimizer's step count, applies to every row.
            return table if _is_scalar(table) else read_table_rows(table, self.states)

        return jax.tree.map(take_rows, tables, is_leaf=is_lazy)

    def put(self, tables: ArrayTree, rows: ArrayTree) -> ArrayTree:
        def put_rows(table: Array, rows: Array) -> Array:
            return rows if _is_scalar(table) else table.at[self.states].set(rows, mode="drop")

        return jax.tree.map(put_rows, tables, rows)

    def add(self, table: Table, rows: Array) -> Table:
        return LazyTable(Partial(_add_to_row, table, rows.at[-1].set(0), self.slots))


Rows: TypeAlias = AllRows | VisitedRows


def select_rows(table: Table, states: Array, state_count: int) -> Rows:
    """Select the rows of `states` if `table` is lazy, and otherwise all `state_count` rows."""
    return VisitedRows.from_visits(states, state_count) if is_lazy(table) else AllRows(state_count)


def count_rows(table: Table, visit_count: int, state_count: int) -> int:
    """Return the `count` of the rows that `select_rows` selects for `visit_count` visits."""
    return visit_count + 1 if is_lazy(table) else state_count


def _map_row(function: Partial, tables: tuple[Table, ...], index: Array) -> Array:
    return function(*(read_table_row(table, index)[None] for table in tables))[0]


def _add_to_row(table: Table, rows: Array, slots: Array, index: Array) -> Array:
    return read_table_row(table, index) + read_row(rows, read_row(slots, index))


def _is_scalar(table: Table) -> bool:
    return not isinstance(table, LazyTable) and jnp.ndim(table) == 0
