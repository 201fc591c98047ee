"""The progress bar of the commands that train."""

import time
from typing import Self

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    SpinnerColumn,
    TaskProgressColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)


class ProgressReporter:
    """A context manager that times compilation and training, and shows a progress bar.

    The bar goes to standard error, and only if that is a terminal.

    Attributes:
      compile_seconds: The total length of the intervals between updates that completed no work.
      train_seconds: The total length of the other intervals.
      completed_work: The work completed at the last update. A sweep counts it in transitions.
    """

    def __init__(self) -> None:
        self.compile_seconds = 0.0
        self.train_seconds = 0.0
        self.completed_work = 0
        console = Console(stderr=True)
        self._bar = Progress(
            SpinnerColumn(),
            "{task.description}",
            BarColumn(),
            TaskProgressColumn(),
            TimeElapsedColumn(),
            TimeRemainingColumn(),
            console=console,
            transient=True,
            disable=not console.is_terminal,
        )

    def __enter__(self) -> Self:
        self._task_id = self._bar.add_task("compiling", total=None)
        self._bar.start()
        self._last_update_time = time.perf_counter()
        return self

    def __exit__(self, *exception_info: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def update(self, completed_work: int, total_work: int) -> None:
        """Record the work completed so far. Pass this method as the library's `progress`."""
        now = time.perf_counter()
        elapsed_seconds = now - self._last_update_time
        self._last_update_time = now
        if completed_work > self.completed_work:
            self.train_seconds += elapsed_seconds
        else:
            self.compile_seconds += elapsed_seconds
        self.completed_work = completed_work
        stage = "training" if completed_work < total_work else "finishing"
        self._bar.update(
            self._task_id, description=stage, completed=completed_work, total=total_work
        )
