"""A thread pool for model calls that does not delay an error or Ctrl-C."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor


def map_concurrently[T, R](
    function: Callable[[T], R], items: Iterable[T], thread_count: int
) -> list[R]:
    """Return `function` of each item, in order. An exception cancels the items not yet started.

    With a `thread_count` of 1, `function` runs on the calling thread.
    """
    if thread_count == 1:
        return list(map(function, items))
    pool = ThreadPoolExecutor(thread_count)
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
