"""Spreads work over the cores.

The threads last for one call. Numba's and OpenMP's standing pools would compete with the
encoder's, and hang in a forked child.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numba

_CHUNK = 128  # queries that share one pass over the rows


class Spares[T](list[T]):
    """Working memory that no thread is using. Whoever takes some appends it when done."""

    def take(self) -> T | None:
        try:
            return self.pop()
        except IndexError:
            return None


def in_chunks(count: int, work: Callable[[slice], object], most: int = _CHUNK) -> None:
    """Call `work` on slices that cover `range(count)`, each of at most so many."""
    if count == 1:
        work(slice(1))
        return
    threads: int = numba.config.NUMBA_NUM_THREADS
    size = max(1, min(most, -(-count // threads)))
    starts = iter(range(0, count, size))

    def drain() -> None:
        try:
            for start in starts:
                work(slice(start, start + size))
        finally:
            for _ in starts:  # after an error or Ctrl-C, leave the other threads nothing
                pass

    with ThreadPoolExecutor(threads) as pool:
        helpers = [pool.submit(drain) for _ in range(min(threads, -(-count // size)) - 1)]
        drain()
        for helper in helpers:
            helper.result()


def read_ahead[T](stream: Iterator[T]) -> Iterator[T]:
    """Make the next item on another core while this one is used. No item may be None."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, stream, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, stream, None)
            yield item
