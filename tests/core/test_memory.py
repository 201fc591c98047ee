"""Tests of the memory limit, on copies of the files that Linux provides."""

import psutil
import pytest

from jaxrisk.core import memory

UNLIMITED_V1 = 2**63 - 4096


@pytest.mark.parametrize(
    ("membership", "files", "expected_limit"),
    [
        (
            "0::/slurm/job_7/step_0\n",
            {"slurm/job_7/memory.max": 2**28, "slurm/job_7/step_0/memory.max": "max"},
            2**28,
        ),
        ("0::/\n", {"memory.max": 2**27, "other/memory.max": 1}, 2**27),
        (
            "5:cpu,cpuacct:/a\n4:memory:/slurm/job:7\n0::/b\n",
            {
                "memory/memory.limit_in_bytes": UNLIMITED_V1,
                "memory/slurm/job:7/memory.limit_in_bytes": 2**26,
            },
            2**26,
        ),
        ("4:memory:/docker/a\n", {"memory/memory.limit_in_bytes": UNLIMITED_V1}, None),
        (None, {}, None),
    ],
    ids=["ancestor in version 2", "container", "version 1", "no limit", "no cgroups"],
)
def test_host_memory_respects_cgroup_limits(
    membership, files, expected_limit, tmp_path, monkeypatch
):
    monkeypatch.setattr(memory, "MEMBERSHIP_PATH", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    if membership:
        memory.MEMBERSHIP_PATH.write_text(membership)
    for name, limit in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{limit}\n")
    assert memory.get_host_memory() == (expected_limit or psutil.virtual_memory().total)
