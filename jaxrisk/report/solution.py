"""Saves the policy of a solution."""

import shutil
from pathlib import Path

from jaxrisk.io.outputs import OutputSet
from jaxrisk.solvers.solution import Solution

INFEASIBLE_PREFIX = "infeasible-"
POLICY_FILE_NAMES = "policy.csv", "policy.npz"
FILE_NAMES = [*POLICY_FILE_NAMES, *(INFEASIBLE_PREFIX + name for name in POLICY_FILE_NAMES)]


def save_solution(solution: Solution, outputs: OutputSet) -> Path:
    """Save the policy and return its path.

    An infeasible policy never replaces a feasible one. It is saved beside it, with
    `INFEASIBLE_PREFIX` in its name.
    """
    policy_paths = [outputs.directory / name for name in POLICY_FILE_NAMES]
    existing_paths = [path for path in policy_paths if path.exists()]
    has_feasible_policy = bool(existing_paths and outputs.attributes.get("feasible"))
    keeps_existing = has_feasible_policy and not solution.feasible
    file_name = f"policy{solution.policy.suffix}"
    if keeps_existing:
        file_name = INFEASIBLE_PREFIX + file_name
    with outputs.replace_files(feasible=solution.feasible or keeps_existing) as directory:
        solution.policy.save(directory / file_name)
        if keeps_existing:
            shutil.copy2(existing_paths[0], directory)
    return outputs.directory / file_name
