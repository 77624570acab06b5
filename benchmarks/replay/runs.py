"""What is timed, in an engine's own process."""

import contextlib
import itertools
import random
import statistics
import time
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import psutil

from benchmarks.replay.hosts import Request

MOST_SUBMITTING = 0.01  # seconds before the outputs get their turn


class Pace(NamedTuple):
    """A run's length. A turnover is as many tokens as there are in one request for each seat."""

    seats: int
    ramp: float  # turnovers before the clock starts
    timed: float  # turnovers
    most_seconds: float  # for each of the two


def staggered(requests: list[Request]) -> list[int]:
    """Tokens after which to cut each off, so that they end as they would in steady traffic.

    There a seat holds a request with a chance that goes by its length, at a uniform point of it.
    """
    rng, lengths = random.Random(0), [len(request.trace) for request in requests]
    left = sorted(rng.randint(1, each) for each in rng.choices(lengths, lengths, k=len(lengths)))
    by_length = sorted(range(len(lengths)), key=lengths.__getitem__)
    return [cut for _, cut in sorted(zip(by_length, left, strict=True))]


class Traffic:
    """Keeps so many requests in flight: each that ends is replaced. The first have `cuts`."""

    def __init__(self, host, requests: Iterator[Request], in_flight: int, cuts: list[int]) -> None:
        self._host, self._requests, self._in_flight = host, requests, in_flight
        self._cuts, self._tokens_left = iter(cuts), {}
        self.live: dict[str, float] = {}  # when each was submitted, or got its latest token
        self.started: set[str] = set()
        self.endings: Counter[str] = Counter()
        self.num_submitted = self.num_tokens = 0
        self.firsts: list[float] = []
        self.gaps: list[float] = []
        self.ran_out = False

    def submit(self, request: Request) -> str:
        now, cut = time.monotonic(), next(self._cuts, None)
        key = self._host.submit(
            request._replace(trace=request.trace[:cut]) if request.sampled else request
        )
        if cut and not request.sampled:
            self._tokens_left[key] = cut
        self.live[key] = now
        self.num_submitted += 1
        return key

    def step(self) -> bool:
        """Whether any output came."""
        until = time.monotonic() + MOST_SUBMITTING
        while len(self.live) < self._in_flight and time.monotonic() < until:
            if (request := next(self._requests, None)) is None:
                self.ran_out = True
                break
            self.submit(request)
        events = self._host.poll(wait=len(self.live) >= self._in_flight)
        now, live, left, over = time.monotonic(), self.live, self._tokens_left, []
        for key, num_tokens, finish_reason in events:
            if key not in live:
                self.num_tokens += num_tokens * (key is None)
                continue
            if num_tokens:
                (self.gaps if key in self.started else self.firsts).append(now - live[key])
                self.started.add(key)
                self.num_tokens += num_tokens
                live[key] = now
            if finish_reason:
                self.endings[finish_reason] += 1
                del live[key]
            elif key in left:
                left[key] -= num_tokens
                if left[key] <= 0:
                    over.append(key)
                    del left[key]
        if over:
            self.abort(over)
        return bool(events)

    def run(self, seconds: float, until=lambda: False) -> None:
        """It ends just after an engine step, if they come, so that no step counts in part."""
        end = time.monotonic() + seconds
        while not self.ran_out and not until():
            if time.monotonic() > end + (0 if self.step() else 0.25):
                break

    def abort(self, keys) -> None:
        self._host.abort(keys := list(keys))
        for key in keys:
            self.live.pop(key, None)

    def end(self) -> None:
        self.abort(self.live)
        self._host.drop_compiles()
        settle()


def family(process: psutil.Process) -> list[psutil.Process]:
    return [process, *process.children(recursive=True)]


def processor_seconds(processes: list[psutil.Process]) -> float:
    total = 0.0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:2])
    return total


def settle(most_seconds: float = 4) -> None:
    """Waits until the engine has no work left, since the next run may be another engine's."""
    processes, end = family(psutil.Process())[1:], time.monotonic() + most_seconds
    while time.monotonic() < end:
        before = processor_seconds(processes)
        time.sleep(0.06)
        if processor_seconds(processes) - before < 0.025:
            return


def steady(host, requests: list[Request], pace: Pace) -> dict:
    """Throughput with every seat taken, and a quarter as many requests waiting."""
    seats = pace.seats
    source = iter(requests) if requests[0].constraint else itertools.cycle(requests)
    traffic = Traffic(host, source, seats + seats // 4, staggered(requests[:seats]))
    turnover = seats * statistics.mean(len(request.trace) for request in requests)
    processes = family(psutil.Process())

    def has_settled() -> bool:
        """The first requests come at once, and a backlog of their compiles gets time to clear."""
        ramps = traffic.num_tokens / (pace.ramp * turnover)
        running = traffic.started & traffic.live.keys() if ramps > 1 else ()
        return ramps > 1.5 or len(running) > 0.9 * seats

    traffic.run(pace.most_seconds, has_settled)
    traffic.num_tokens, traffic.firsts, traffic.gaps = 0, [], []
    began, own, used = time.monotonic(), time.process_time(), processor_seconds(processes)
    traffic.run(pace.most_seconds, lambda: traffic.num_tokens >= pace.timed * turnover)
    elapsed = time.monotonic() - began
    result = {
        "rate": traffic.num_tokens / elapsed,
        "seconds": elapsed,
        "turnovers": traffic.num_tokens / turnover,
        "first": statistics.median(traffic.firsts) if traffic.firsts else None,
        "gap": float(np.percentile(traffic.gaps, 99)) if traffic.gaps else None,
        "client_cores": (time.process_time() - own) / elapsed,
        "cores": (processor_seconds(processes) - used) / elapsed,
        "endings": dict(traffic.endings),
        "used": traffic.num_submitted,
    }
    traffic.end()
    return result


def pair(host, requests: list[Request], pace: Pace) -> dict:
    """The same texts, and as many tokens timed, without their constraints and with.

    Only a constraint's cost depends on how far its request has got, so the first needs less ramp.
    """
    free = [request._replace(constraint=None) for request in requests]
    return {
        "free": steady(host, free, pace._replace(ramp=pace.ramp / 3)),
        "bound": steady(host, requests, pace),
    }


def first_tokens(host, requests: list[Request], plain: list[Request], seats: int, most: float):
    """Seconds to each request's first token, one at a time, with most seats taken by `plain`.

    In place of the seconds there is "refused", "error", or "late" after `most` seconds.
    """
    free = (request._replace(constraint=None) for request in itertools.cycle(plain))
    busy, times = seats * 15 // 16, []
    traffic = Traffic(host, free, busy, staggered(plain[:busy]))
    traffic.run(most, lambda: traffic.num_tokens > 20 * busy)
    for request in requests:
        began, refused = time.monotonic(), traffic.endings["refused"]
        key = traffic.submit(request)
        traffic.run(most, lambda key=key: key in traffic.started or key not in traffic.live)
        if key in traffic.started:
            times.append(time.monotonic() - began)
        elif key in traffic.live:
            times.append("late")
            break  # Its compile may go on, and would slow the next.
        else:
            times.append("refused" if traffic.endings["refused"] > refused else "error")
        traffic.abort([key])
    traffic.end()
    return times
