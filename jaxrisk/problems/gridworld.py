"""A gridworld with a short risky route and a long safe one."""

import itertools
from typing import Annotated

from annotated_types import Ge, Le

from jaxrisk.core.ranges import Fraction, NonNegative
from jaxrisk.envs.labels import Labels
from jaxrisk.envs.model import Model
from jaxrisk.envs.outcomes import from_outcomes

MOVES = {"right": (0, 1), "down": (1, 0), "up": (-1, 0)}
"""The (row, column) offset of every action."""


def gridworld(
    width: Annotated[int, Ge(3), Le(300)] = 6,
    height: Annotated[int, Ge(2), Le(300)] = 3,
    hazard: Fraction = 0.1,
    damage: NonNegative = 4.0,
    discount: Fraction = 1.0,
) -> Model:
    """Cross a grid by a short route over thin ice or a long, safe route along the shore.

        S ≈ ≈ ≈ ≈ G
        . ~ ~ ~ ~ .
        . . . . . .

    The agent moves from S to G: right or down, and up in the last column. Every move costs 1.

    Args:
      width: The number of columns.
      height: The number of rows.
      hazard: The probability of a fall on entering an ice cell of the top row. It decreases
        linearly to 0 in the bottom row.
      damage: The additional cost of a fall.
      discount: The discount factor.
    """
    cells = list(itertools.product(range(height), range(width)))
    state_indices = {cell: index for index, cell in enumerate(cells)}
    outcomes = []
    for (row, column), state in state_indices.items():
        available_moves = ("up",) if column == width - 1 else ("right", "down")
        for action, (move, (row_offset, column_offset)) in enumerate(MOVES.items()):
            next_row = row + row_offset
            next_column = column + column_offset
            next_state = state_indices.get((next_row, next_column))
            if next_state is None or move not in available_moves:
                continue
            is_on_ice = 0 < next_column < width - 1
            fall_probability = hazard * (1 - next_row / (height - 1)) if is_on_ice else 0.0
            outcomes.append((state, action, next_state, 1 - fall_probability, -1.0))
            outcomes.append((state, action, next_state, fall_probability, -1.0 - damage))
    labels = Labels([f"r{row}c{column}" for row, column in cells], list(MOVES))
    mdp = from_outcomes(*zip(*outcomes, strict=True), discount=discount, labels=labels)
    return Model(mdp, labels)
