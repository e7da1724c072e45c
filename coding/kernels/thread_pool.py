"""The process-wide pool of blocking threads. Sub-millisecond tasks use `spin_pool` instead."""

import os
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from typing import Any


@cache
def _get_pool(_process_id: int) -> ThreadPoolExecutor:
    """Return the pool of this process, since threads do not survive a fork."""
    return ThreadPoolExecutor((os.cpu_count() or 1) + 4, thread_name_prefix="bitfold")


def submit_job[Result](job: Callable[..., Result], *arguments: Any) -> Future[Result]:
    """Start `job(*arguments)` in the pool, and return its future.

    Once the main thread has ended, Python's pools accept no work, and the job runs in the caller.
    A job must not wait for another job of the pool.
    """
    try:
        return _get_pool(os.getpid()).submit(job, *arguments)
    except RuntimeError as error:
        if not str(error).startswith("cannot schedule"):  # Only then was the job not queued.
            raise
    future: Future[Result] = Future()
    future.set_result(job(*arguments))
    return future


def map_in_threads[Result](
    job: Callable[[Any], Result], items: Iterable[Any], thread_count: int
) -> list[Result]:
    """Return `job(item)` for each item, in order, using at most `thread_count` threads.

    After an exception or an interrupt, the running jobs finish and no further job starts.
    """
    if thread_count <= 1:
        return list(map(job, items))
    pending = deque(enumerate(items))
    results: dict[int, Result] = {}

    def run_pending() -> None:
        while True:
            try:
                index, item = pending.popleft()
            except IndexError:
                return
            results[index] = job(item)

    futures = [submit_job(run_pending) for _ in range(min(thread_count, len(pending)))]
    try:
        wait(futures, return_when="FIRST_EXCEPTION")
    finally:
        pending.clear()
        wait(futures)
    for future in futures:
        future.result()
    return [results[index] for index in range(len(results))]
