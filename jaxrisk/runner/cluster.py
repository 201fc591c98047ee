"""Connects the processes of a multi-machine sweep.

The processes share a directory, and exchange only a few JSON messages, which process 0 relays over
TCP. JAX's public interface offers only array collectives, which cannot wait for hours.
"""

import dataclasses
import io
import json
import socket
import time
from collections.abc import Callable
from typing import Any

from jaxrisk.core.errors import InputError

CONNECT_TIMEOUT_SECONDS = 300
HANDSHAKE_TIMEOUT_SECONDS = 10
RETRY_SECONDS = 0.2
MAX_MESSAGE_BYTES = 2**28


@dataclasses.dataclass
class _Job:
    process_index: int = 0
    process_count: int = 1
    connections: list[io.BufferedIOBase] = dataclasses.field(default_factory=list)
    """Process 0 connects to all other processes, in index order. They connect only to it."""


_job = _Job()


def join_job(coordinator: str, processes: int, process: int, bind: str | None = None) -> None:
    """Join this process to a job, whose processes then share the work of each `sweep`.

    It waits up to five minutes for the other processes. Nothing is detected from the environment.

    Args:
      coordinator: The address of process 0, as HOST:PORT.
      processes: The number of processes in the job.
      process: The index of this process, from 0.
      bind: The address that process 0 listens on. If None, it listens only on `coordinator`.

    Raises:
      InputError: If an argument is malformed, or the processes cannot connect in time.
    """
    global _job
    if not 0 <= process < processes:
        raise InputError(f"the process must be from 0 to {processes - 1}; got {process}")
    address = _parse_address(coordinator)
    bind_address = _parse_address(bind or coordinator)
    try:
        if process == 0:
            connections = _accept_processes(bind_address, processes)
        else:
            connections = [_connect(address)]
            _send(connections[0], [process, processes])
    except OSError as error:
        raise InputError(
            f"process {process} cannot join the job at {coordinator}: {error}"
        ) from None
    _job = _Job(process, processes, connections)


def get_process_index() -> int:
    """Return the index of this process in its job, or 0 outside a job."""
    return _job.process_index


def get_process_count() -> int:
    """Return the number of processes in the job, or 1 outside a job."""
    return _job.process_count


def run_and_all_gather(function: Callable[[], Any]) -> list[Any]:
    """Call `function` in every process, and return all the results, which must be JSON data.

    Raises:
      InputError: In every process, if `function` raised it in any, or a process was lost.
    """
    try:
        message = {"result": function()}
    except InputError as error:
        message = {"error": str(error)}
    try:
        messages = _all_gather(message)
    except OSError:
        raise InputError(
            "another process of this job was lost; the same command resumes the sweep"
        ) from None
    for message in messages:
        if "error" in message:
            raise InputError(message["error"])
    return [message["result"] for message in messages]


def _all_gather(message: dict[str, Any]) -> list[dict[str, Any]]:
    if _job.process_index > 0:
        _send(_job.connections[0], message)
        return _receive(_job.connections[0])
    messages = [message, *map(_receive, _job.connections)]
    for connection in _job.connections:
        _send(connection, messages)
    return messages


def _parse_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise InputError(f"an address needs the form HOST:PORT; got '{address}'")
    return host.strip("[]"), int(port)


def _accept_processes(address: tuple[str, int], process_count: int) -> list[io.BufferedIOBase]:
    family = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0][0]
    connections: dict[int, io.BufferedIOBase] = {}
    with socket.create_server(address, family=family, backlog=process_count) as server:
        server.settimeout(CONNECT_TIMEOUT_SECONDS)
        while len(connections) < process_count - 1:
            with server.accept()[0] as client:
                connection = _open_stream(client, HANDSHAKE_TIMEOUT_SECONDS)
                try:
                    index, count = _receive(connection)
                except (OSError, TypeError, ValueError):
                    connection.close()  # It is not part of the job: a health check, for example.
                    continue
                client.settimeout(None)
            if count != process_count or index in connections:
                raise ConnectionError(
                    f"process {index} joined twice, or with processes={count} instead of "
                    f"{process_count}"
                )
            connections[index] = connection
    return [connections[index] for index in sorted(connections)]


def _connect(address: tuple[str, int]) -> io.BufferedIOBase:
    deadline = time.monotonic() + CONNECT_TIMEOUT_SECONDS
    while True:
        try:
            with socket.create_connection(address, CONNECT_TIMEOUT_SECONDS) as client:
                return _open_stream(client, None)
        except ConnectionRefusedError:  # Process 0 may not have started yet.
            if time.monotonic() > deadline:
                raise
            time.sleep(RETRY_SECONDS)


def _open_stream(client: socket.socket, timeout: float | None) -> io.BufferedIOBase:
    """Return a stream that keeps the connection open after `client` is closed."""
    client.settimeout(timeout)
    # A wait may last as long as a sweep, so keepalive probes detect a lost machine instead.
    client.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return client.makefile("rwb")


def _send(connection: io.BufferedIOBase, message: Any) -> None:
    connection.write(json.dumps(message).encode() + b"\n")
    connection.flush()


def _receive(connection: io.BufferedIOBase) -> Any:
    try:
        return json.loads(connection.readline(MAX_MESSAGE_BYTES))
    except ValueError:
        raise ConnectionError("the connection closed, or sent an invalid message") from None
