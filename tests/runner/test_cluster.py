import socket
import subprocess
import sys

import pytest

from jaxrisk.core.errors import InputError
from jaxrisk.runner import cluster

WORKER = """
import sys
from jaxrisk.core.errors import InputError
from jaxrisk.runner import cluster

address, index = sys.argv[1], int(sys.argv[2])
if index == 1:  # A connection that is not part of the job must be ignored.
    cluster._connect(cluster._parse_address(address)).close()
cluster.join_job(address, 3, index, bind=address)

def fail_in_one_process():
    if index == 2:
        raise InputError("disk full")

print(cluster.run_and_all_gather(lambda: 10 * index))
for function in (fail_in_one_process, sys.exit if index == 1 else list):
    try:
        cluster.run_and_all_gather(function)
    except InputError as error:
        print(str(error).partition(";")[0])
"""


@pytest.fixture
def address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def test_run_and_all_gather_shares_results_errors_and_lost_processes(address):
    processes = {
        index: subprocess.Popen(
            [sys.executable, "-c", WORKER, address, str(index)], stdout=subprocess.PIPE, text=True
        )
        for index in (2, 1, 0)
    }
    try:
        outputs = [processes[index].communicate(timeout=60)[0].splitlines() for index in range(3)]
    finally:
        for process in processes.values():
            process.kill()
    expected = ["[0, 10, 20]", "disk full", "another process of this job was lost"]
    assert outputs == [expected, expected[:2], expected]


@pytest.mark.parametrize("process", [0, 1])
def test_join_job_times_out_without_other_processes(address, process, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_TIMEOUT_SECONDS", 0.1)
    with pytest.raises(InputError, match=f"process {process} cannot join the job"):
        cluster.join_job(address, 2, process, bind=address)
    assert cluster.get_process_count() == 1
