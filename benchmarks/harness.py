"""The flags that the CPU benchmarks share, and workers that a hang or a crash cannot spoil."""

import argparse
import contextlib
import ctypes
import gc
import json
import multiprocessing
import random
import resource
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from tqdm import tqdm

from benchmarks import contenders

_MEMORY_CAP = 6 << 30


@dataclass
class Failure:
    outcome: str  # "refused", "crashed" or "over time"
    detail: str = ""


def new_parser(description: str, timeout: float) -> argparse.ArgumentParser:
    def contender(name: str) -> str:
        if name not in contenders.BARE and name.partition(":")[0] != "structgen":
            raise argparse.ArgumentTypeError(f"{name!r} is not a contender; see --help")
        return name

    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--contenders",
        nargs="+",
        type=contender,
        default=contenders.DEFAULT,
        metavar="NAME",
        help=f"structgen, structgen:BACKEND, {', '.join(contenders.BARE)} "
        f"(default: {' '.join(contenders.DEFAULT)})",
    )
    parser.add_argument("--jobs", type=int, default=1, help="worker processes")
    parser.add_argument("--timeout", type=float, default=timeout, help="seconds a case")
    parser.add_argument("--failures", type=Path, help="write each failure here, as a JSON line")
    parser.add_argument("--seed", type=int, default=0)
    return parser


def add_maskbench(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--maskbench", type=Path, help="a folder of MaskBench's JSON files")
    parser.add_argument("--sample", type=int, help="take this many of its schemas, at random")
    parser.add_argument("--only", default="", help="take the cases with this text in their name")


def maskbench_paths(arguments: argparse.Namespace) -> list[Path]:
    paths = sorted(arguments.maskbench.glob("*.json"))
    if not paths:
        raise SystemExit(f"there are no JSON files in {arguments.maskbench}")
    paths = [path for path in paths if arguments.only in path.name]
    random.Random(arguments.seed).shuffle(paths)
    return paths[: arguments.sample]


def valid_documents(entry: dict[str, Any]) -> list[str]:
    tests = entry.get("tests", [])
    return [json.dumps(test["data"], ensure_ascii=False) for test in tests if test["valid"]]


@contextlib.contextmanager
def failure_log(path: Path | None) -> Iterator[Callable[..., None]]:
    if path is None:
        yield lambda **record: None
        return
    with path.open("w") as file:
        yield lambda **record: print(json.dumps(record), file=file, flush=True)


def memory_bytes(field: str = "VmRSS") -> int:
    """This process's resident memory, or its peak with `VmHWM`. Linux only."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) << 10


def baseline_memory_bytes() -> int:
    """Resident memory, once the allocator has given back what it could reuse unseen."""
    gc.collect()
    with contextlib.suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    return memory_bytes()


def run_cases(
    name: str,
    work: Callable[[contenders.Contender, Any], Any],
    cases: Sequence[Any],
    arguments: argparse.Namespace,
    *,
    fresh: bool = False,
    timeout: float | None = None,
) -> Iterator[tuple[Any, Any]]:
    """Yield each case with `work(contender, case)` or a `Failure`, as they finish.

    The contender is warm. With `fresh`, each case has a process of its own.
    """
    contender = contenders.load(name)
    waiting = list(reversed(range(len(cases))))
    workers: list[_Worker] = []
    progress = tqdm(total=len(cases), desc=name, leave=False, disable=None)
    try:
        while waiting or workers:
            while waiting and len(workers) < arguments.jobs:
                workers.append(_Worker(contender, work, cases))
                workers[-1].send(waiting.pop(), timeout or arguments.timeout)
            first_deadline = min(worker.deadline for worker in workers)
            wait([worker.pipe for worker in workers], first_deadline - time.monotonic())
            for worker in [worker for worker in workers if worker.is_due()]:
                index, (result, usable) = worker.index, worker.receive()
                if usable and waiting and not fresh:
                    worker.send(waiting.pop(), timeout or arguments.timeout)
                else:
                    worker.stop()
                    workers.remove(worker)
                progress.update()
                yield cases[index], result
    finally:
        progress.close()
        for worker in workers:
            worker.stop()


class _Worker:
    def __init__(self, contender, work, cases) -> None:
        context = multiprocessing.get_context("fork")
        self.pipe, theirs = context.Pipe()
        self._process = context.Process(target=self._serve, args=(theirs, contender, work, cases))
        self._process.start()
        theirs.close()
        try:
            self.pipe.recv()
        except EOFError:
            raise SystemExit("a worker failed while warming up") from None

    def _serve(self, pipe, contender, work, cases) -> None:
        self.pipe.close()
        _, hard = resource.getrlimit(resource.RLIMIT_DATA)
        if hard == resource.RLIM_INFINITY:
            resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_CAP, hard))
        contender.warm_up()
        gc.freeze()  # as vLLM does once it has started
        pipe.send(None)
        with contextlib.suppress(EOFError):
            while True:
                case = cases[pipe.recv()]
                try:
                    result = work(contender, case)
                except contenders.RefusedError as error:
                    result = Failure("refused", str(error)[:500])
                except Exception:
                    result = Failure("crashed", traceback.format_exc(limit=-4))
                pipe.send(result)

    def send(self, index: int, timeout: float) -> None:
        self.index, self.deadline = index, time.monotonic() + timeout
        self.pipe.send(index)

    def is_due(self) -> bool:
        return self.pipe.poll() or time.monotonic() >= self.deadline

    def receive(self) -> tuple[Any, bool]:
        """The result, and whether the worker can take another case."""
        if not self.pipe.poll():
            return Failure("over time"), False
        try:
            return self.pipe.recv(), True
        except (EOFError, ConnectionError):
            self._process.join(1)
            return Failure("crashed", f"exit code {self._process.exitcode}"), False

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
        self.pipe.close()
