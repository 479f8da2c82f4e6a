"""Progress on standard error, shown only once a wait has lasted a while."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

_Result = TypeVar("_Result")
WORKER = "vecsel worker"
_DELAY = 2.0  # seconds


def progress_bar(label: str, total: int | None, unit: str, layout: str | None = None) -> Any:
    from tqdm import tqdm  # slow to import, and most searches do without it

    class Bar(tqdm):  # type: ignore[type-arg]
        monitor_interval = 0  # no watcher thread
        _lock = threading.RLock()  # the default is a semaphore shared between processes

    return Bar(
        desc=label,
        total=total,
        unit=f" {unit}",
        delay=_DELAY,
        mininterval=0.5,
        miniters=1,
        smoothing=0,
        leave=False,
        bar_format=layout,
    )


def run_with_clock(label: str, work: Callable[[], _Result]) -> _Result:
    """Run work that reports no progress on a new thread, and show the time that it takes."""
    outcome: Future[_Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    # Not a daemon: native code that is still running when Python shuts down aborts the process.
    threading.Thread(target=run, name=WORKER, daemon=False).start()
    with progress_bar(label, None, "s", "{desc}: {elapsed}") as bar:
        while not wait([outcome], timeout=1).done:
            bar.update()
    return outcome.result()
