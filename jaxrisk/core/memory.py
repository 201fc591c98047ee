"""The memory that this process may use."""

from pathlib import Path, PurePosixPath

MEMBERSHIP_PATH = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")
LIMIT_FILES = {"": ("", "memory.max"), "memory": ("memory", "memory.limit_in_bytes")}
"""The mount and the file of the memory limit by controller, for cgroup versions 2 and 1."""


def get_host_memory() -> int:
    """Return the physical memory in bytes, or a lower limit set by a container or a scheduler."""
    import psutil

    return min([psutil.virtual_memory().total, *_list_cgroup_limits()])


def _list_cgroup_limits() -> list[int]:
    """Return the limits of this process's cgroups and their ancestors, where SLURM sets them."""
    limits = []
    for line in _read_text(MEMBERSHIP_PATH).splitlines():
        _, controllers, group_name = line.split(":", 2)
        group = PurePosixPath(group_name.lstrip("/"))
        for controller in LIMIT_FILES.keys() & controllers.split(","):
            mount, file_name = LIMIT_FILES[controller]
            paths = [CGROUP_ROOT / mount / level / file_name for level in (group, *group.parents)]
            limits += [int(text) for text in map(_read_text, paths) if text.isdigit()]
    return limits


def _read_text(path: Path) -> str:
    """Return the stripped text of a file, which is empty if the system does not provide it."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
