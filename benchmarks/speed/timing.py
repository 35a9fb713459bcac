"""Time an operation and its baseline in alternating rounds, so that background load affects both equally."""

import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from benchmarks.harness import Measurements

MIN_ROUND_SECONDS = 0.02
TIME_BUDGET_SECONDS = 2.0  # checked after each pair of rounds
MAX_ROUND_COUNT = 30

type Operation = Callable[[], object]


class Comparison(NamedTuple):
    """An operation and the baseline against which it is timed.

    :param name: The description of the operation in the table.
    :param operation: The code under test.
    :param baseline_name: The description of the baseline in the table.
    :param baseline: The reference code.
    :param target_ratio: The highest acceptable ratio of the operation's time to the baseline's, if there is one.
    """

    name: str
    operation: Operation
    baseline_name: str
    baseline: Operation
    target_ratio: float | None = None


class Timing(NamedTuple):
    """The result of a `Comparison`, with the seconds per call in place of the two functions."""

    name: str
    seconds: float
    baseline_name: str
    baseline_seconds: float
    target_ratio: float | None = None


def time_comparison(comparison: Comparison) -> Timing:
    """Return the CPU seconds per call of both functions of `comparison`, each from its fastest round."""
    operation_seconds: list[float] = []
    baseline_seconds: list[float] = []
    start_time = time.process_time()
    for _ in range(MAX_ROUND_COUNT):
        operation_seconds.append(_time_round(comparison.operation))
        baseline_seconds.append(_time_round(comparison.baseline))
        if time.process_time() - start_time >= TIME_BUDGET_SECONDS:
            break
    return Timing(
        comparison.name,
        min(operation_seconds),
        comparison.baseline_name,
        min(baseline_seconds),
        comparison.target_ratio,
    )


def serialize_timings(timings: Iterable[Timing]) -> Measurements:
    """Return `timings` as the measurements of a job: a list of dicts under the key `timings`."""
    return {"timings": [timing._asdict() for timing in timings]}


def _time_round(operation: Operation) -> float:
    """Call `operation` repeatedly for at least `MIN_ROUND_SECONDS`, and return the mean CPU seconds per call."""
    call_count = 0
    start_time = time.process_time()
    while not call_count or time.process_time() - start_time < MIN_ROUND_SECONDS:
        operation()
        call_count += 1
    return (time.process_time() - start_time) / call_count
