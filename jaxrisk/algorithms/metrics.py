"""Passes the estimates of runs in progress to a user's callback."""

import threading
import time
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from jaxrisk.algorithms.learner import Info, Learner
from jaxrisk.core.errors import InputError

Callback: TypeAlias = Callable[[dict[str, float]], Any]
"""Called with named scalars between segments of training. docs/workflows.md lists the names."""


class MetricsReporter:
    """Calls one callback, from one thread at a time, with totals over every run of a job."""

    def __init__(self, callback: Callback | None) -> None:
        if not (callback is None or callable(callback)):
            raise InputError(f"callback must be a function of one dict; got {callback!r}")
        self._callback = callback
        self._start_time = time.perf_counter()
        self._transitions = 0
        self._lock = threading.Lock()

    @property
    def has_callback(self) -> bool:
        """Whether there is a callback to report to."""
        return self._callback is not None

    def report_segment(
        self, learner: Learner, history: Info, record_points: np.ndarray, start: int, end: int
    ) -> None:
        """Report that runs have advanced from iteration `start` to `end`.

        Args:
          history: Theirs, with or without a leading axis over runs.
          record_points: The result of `list_record_points` for a whole run.
        """
        if self._callback is None or start == end:
            return
        index = np.searchsorted(record_points, end)  # The entry that the last iteration wrote.
        latest = np.array(history)[..., index].reshape(len(history), -1)
        run_count = latest.shape[1]
        run_transitions = learner.count_transitions(end) - learner.count_transitions(start)
        medians = dict(zip(Info._fields, np.median(latest, axis=1).tolist(), strict=True))
        with self._lock:
            self._transitions += run_count * int(run_transitions)
            seconds = time.perf_counter() - self._start_time
            totals = {"transitions": self._transitions, "seconds": seconds}
            self._callback({"iteration": end, "runs": run_count, **totals, **medians})
