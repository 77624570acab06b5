"""An engine in a process of its own, so that its failure ends no other."""

import contextlib
import importlib
import multiprocessing
import os
import time
from collections import Counter
from pathlib import Path

import psutil

from benchmarks.replay import hosts, runs
from benchmarks.replay.settings import SETTINGS

HOSTS = {"offline": hosts.Offline, "served": hosts.Served, "bundled": hosts.Bundled}
CORES = sorted(os.sched_getaffinity(0))


class EngineError(Exception):
    pass


def _serve(pipe, log: Path, kind: str, ours: bool) -> None:
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if kind == "offline":  # while it waits for its turn on the GPU
        importlib.import_module("vllm.entrypoints.llm")
    folder, keywords = pipe.recv()
    host = HOSTS[kind](folder, ours, **keywords)
    pipe.send(None)
    while True:
        backend, function, arguments = pipe.recv()
        if not ours:
            host.use_backend(backend)
        pipe.send(function(host, *arguments))


class Engine:
    def __init__(self, name: str, ours: bool, logs: Path) -> None:
        self.setting, self.ours = SETTINGS[name], ours
        self.label = f"{name}-{'structgen' if ours else 'stock'}"
        self.used: Counter[tuple[str, str]] = Counter()  # requests, by workload and contender
        self.is_alive = True
        self._log = logs / f"{self.label}.log"
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        arguments = (theirs, self._log, self.setting.host, ours)
        self._process = context.Process(target=_serve, args=arguments)
        self._process.start()
        theirs.close()
        self.pid, self._cores = self._process.pid, None

    def start(self, folder: Path, keywords: dict, deadline: float) -> None:
        self.hold_to(self.setting.cores)
        self._ask((folder, self.setting.keywords(folder) | keywords), deadline - time.monotonic())

    def call(self, backend: str, function, *arguments, timeout: float):
        """`function(host, *arguments)`, in the engine's process."""
        return self._ask((backend, function, arguments), timeout)

    def _ask(self, message, timeout: float):
        try:
            self._pipe.send(message)
            end = time.monotonic() + timeout
            # Its children keep the pipe open, so its own end may not show there.
            while not self._pipe.poll(0.5):
                if not self._process.is_alive():
                    raise EOFError
                if time.monotonic() > end:
                    raise TimeoutError(f"no answer in {timeout:.0f} s")
            return self._pipe.recv()
        except (EOFError, OSError) as error:
            self.stop()
            raise EngineError(f"{self.label} failed: {error!r}\n{self._last_errors()}") from None

    def _last_errors(self) -> str:
        lines = self._log.read_text(errors="replace").splitlines()
        causes = [line for line in lines if "Error" in line][:4]
        return "\n".join(f"    {line[-220:]}" for line in dict.fromkeys([*causes, *lines[-3:]]))

    def _family(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            return runs.family(psutil.Process(self.pid))
        return []

    def hold_to(self, cores: int | None) -> None:
        """Every thread of every process, the client's too: it stands for the API server."""
        if cores != self._cores:
            self._cores = cores
            for process in self._family():
                with contextlib.suppress(psutil.Error):
                    for thread in process.threads():
                        with contextlib.suppress(ProcessLookupError):
                            os.sched_setaffinity(thread.id, CORES[-(cores or 0) :])

    def stop(self) -> None:
        if self.is_alive:
            self.is_alive = False
            for process in (processes := self._family()):
                with contextlib.suppress(psutil.Error):
                    process.kill()
            self._process.join()
            # The GPU's memory is free once they have exited, whether or not they are reaped.
            end = time.monotonic() + 10
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    while process.num_threads() > 1 or process.status() != psutil.STATUS_ZOMBIE:
                        if time.monotonic() > end:
                            return
                        time.sleep(0.05)
