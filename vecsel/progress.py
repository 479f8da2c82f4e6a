"""Progress on standard error, shown only once a wait has lasted a while."""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, Self

WORKER = "vecsel worker"
_DELAY = 2.0  # seconds


class Progress:
    """Counts the work done, and becomes a bar only if the job goes on for a while."""

    def __init__(self, label: str, total: int | None, unit: str, layout: str | None = None) -> None:
        self._options = {"desc": label, "total": total, "unit": f" {unit}", "bar_format": layout}
        self.started, self._done = time.time(), 0
        self._bar: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def _show(self) -> Any:
        from tqdm import tqdm  # slow to import

        class Bar(tqdm):  # type: ignore[type-arg]
            monitor_interval = 0  # no watcher thread
            _lock = threading.RLock()  # the default is a semaphore shared between processes

        style: Any = {"delay": _DELAY, "mininterval": 0.5, "miniters": 1, "smoothing": 0}
        # In a terminal that gives no size, tqdm would show nothing.
        columns = os.get_terminal_size(2).columns if os.isatty(2) else 0
        style |= {"ncols": (columns or 80) - 1, "nrows": 24}
        # A second bar is put on its own line by codes that only a terminal understands.
        bar = Bar(**self._options | style, leave=False, position=None if os.isatty(2) else 0)
        bar.start_t = bar.last_print_t = self.started
        return bar

    def update(self, count: int = 1) -> None:
        self._done += count
        if self._bar is None and time.time() - self.started >= _DELAY:
            self._bar = self._show()
        if self._bar is not None:
            self._bar.update(self._done - self._bar.n)


def show_time(label: str, outcome: Future[Any], earlier: float = 0.0) -> float:
    """Wait for an outcome and show the seconds, counted on from `earlier`. Return them."""
    with Progress(label, None, "s", "{desc}: {elapsed}") as bar:
        bar.started -= earlier
        while not wait([outcome], timeout=0.5).done:
            bar.update()
    return time.time() - bar.started


def run_with_clock[T](label: str, work: Callable[[], T]) -> T:
    """Run work that reports no progress on a new thread, and show the time that it takes."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    # Not a daemon: native code that is still running when Python shuts down aborts the process.
    threading.Thread(target=run, name=WORKER, daemon=False).start()
    show_time(label, outcome)
    return outcome.result()
