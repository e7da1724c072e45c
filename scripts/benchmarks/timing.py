"""Wall-clock timing with only the standard library, since baselines' environments import it."""

import time
from collections.abc import Callable
from typing import Any

TIME_BUDGET_SECONDS, MAX_RUN_COUNT = 0.5, 9


def measure_best_time(action: Callable[[], Any]) -> tuple[Any, float]:
    """The result and the least time, of as many runs as make a quick action measurable."""
    times: list[float] = []
    while sum(times) < TIME_BUDGET_SECONDS and len(times) < MAX_RUN_COUNT:
        start = time.perf_counter()
        result = action()
        times.append(time.perf_counter() - start)
    return result, min(times)
