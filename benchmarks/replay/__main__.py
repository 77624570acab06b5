import argparse
import json
import os
import shutil
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks import replay, workloads
from benchmarks.replay import model, profiles, results, runs
from benchmarks.replay.engines import Engine, EngineError
from benchmarks.replay.hosts import Request
from benchmarks.replay.results import OURS
from benchmarks.replay.settings import SETTINGS, THOUGHT, is_new, stock_backends
from benchmarks.tool_calls import as_row

# In turnovers. The first requests are cut short, so the ramp waits for others to near their ends.
RAMP, WARM_UP = 0.7, 1.8
MOST_SECONDS = 2.5  # for a run's ramp, and for its timed part
LATER_START = 45  # seconds set aside for each later group of engines, whose caches are warm
FIRST_TOKENS, MOST_WAIT = 3, 6  # requests of each kind, and the seconds that each may take


class Cell(NamedTuple):
    engine: Engine
    setting: str
    workload: str
    rounds: int

    def contenders(self) -> tuple[str, ...]:
        """One for each round."""
        if not self.engine.ours:
            return stock_backends(self.workload)[: self.rounds]
        return (OURS,) * (1 if self.workload in workloads.NEWCOMERS else self.rounds)


def plan(arguments, logs: Path) -> list[Cell]:
    engines, cells = {}, []
    chosen = {True: dict(arguments.structgen), False: dict(arguments.stock)}
    for name in chosen[True] | chosen[False]:
        setting = SETTINGS[name]
        stock = name if setting.stock == "own" else setting.stock
        for workload in setting.workloads:
            for owner, ours in [(name, True), (stock, False)]:
                if owner and name in chosen[ours] and workload in (arguments.only or [workload]):
                    if (owner, ours) not in engines:
                        engines[owner, ours] = Engine(owner, ours, logs)
                    cells.append(Cell(engines[owner, ours], name, workload, chosen[ours][name]))
    return cells


def groups(cells: list[Cell], memory: float) -> list[list[Cell]]:
    """The cells, by the engines that are on the GPU together. A setting's engines stay together."""
    found: list[list[Cell]] = []
    for setting in dict.fromkeys(cell.engine.setting.title for cell in cells):
        own = [cell for cell in cells if cell.engine.setting.title == setting]
        for group in found:
            if sum(e.setting.memory for e in {cell.engine for cell in group + own}) <= memory:
                group += own
                break
        else:
            found.append(own)
    return found


class Replay:
    def __init__(self, arguments, folder: Path, cells: list[Cell], began: float) -> None:
        from tokenizers import Tokenizer

        self._arguments, self._folder, self._began = arguments, folder, began
        self._run = time.strftime("%Y-%m-%dT%H:%M:%S")
        self.deadline = began + 60 * arguments.minutes
        model.write_tokenizer(folder / "tokenizer", arguments.ranks)
        for shape in {cell.engine.setting.shape for cell in cells}:
            shutil.copytree(folder / "tokenizer", folder / shape)
            model.write_config(folder / shape, "tiny" if arguments.tiny else shape)
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer" / "tokenizer.json"))
        self._streams = workloads.streams(arguments.path)
        self._traces: dict[str, list] = {}
        self._as_served: dict[str, list] = {}  # structgen's server makes its own tag of tools

    def say(self, text: str) -> None:
        print(f"[{time.monotonic() - self._began:3.0f} s] {text}", flush=True)

    def _encode(self, *texts: str) -> list[list[int]]:
        return [each.ids for each in self._tokenizer.encode_batch_fast(texts, False, False)]

    def tokenize(self, names) -> None:
        for name in {"32-schemas", *names} - self._traces.keys():
            stream = self._streams[name][: 32 * self._arguments.seats]
            self._traces[name] = self._encode(*(text + "<|end_of_text|>" for _, text in stream))
            self._as_served[name] = [
                {"structural_tag": as_row(tag)} if (tag := each.get("structural_tag")) else each
                for each, _ in stream
            ]

    def _requests(self, cell: Cell, contender: str, count: int) -> list[Request]:
        """The next ones that this engine has not seen."""
        setting, first = SETTINGS[cell.setting], cell.engine.used[cell.workload, contender]
        texts = ("Answer:<think>", THOUGHT) if setting.reasoning else ("Answer:", "")
        prompt, thought = self._encode(*texts)
        stream, traces = self._streams[cell.workload], self._traces[cell.workload]
        return [
            Request(
                self._as_served[cell.workload][index] if cell.engine.ours else stream[index][0],
                thought + trace,
                trace[:-1] + prompt if setting.quotes_answer else prompt,
                setting.options,
                setting.sampled,
            )
            for index, trace in enumerate(traces[first : first + count], first)
        ]

    def _seats(self, engine: Engine) -> int:
        return max(round(self._arguments.seats * engine.setting.seats), 4)

    def start(self, engine: Engine, cells: list[Cell], tokenized) -> None:
        """Starts it, and warms it up on what it will be timed on."""
        seats, keywords = self._seats(engine), {}
        if engine.setting.host == "served":
            keywords["tools"] = self._streams[workloads.SERVED][0][0]["tools"]
        steps = {
            (cell.workload, contender): cell
            for cell in cells
            for contender in cell.contenders()
            if cell.engine is engine and cell.workload not in workloads.NEWCOMERS
        }
        cell = next(cell for cell in cells if cell.engine is engine)
        steps = steps or {
            ("32-schemas", cell.contenders()[0]): cell._replace(workload="32-schemas")
        }
        try:
            folder = self._folder / engine.setting.shape
            engine.start(folder, keywords | {"max_num_seqs": seats}, self._start_by)
            started = time.monotonic() - self._began
            tokenized.result()
            for number, ((workload, contender), cell) in enumerate(steps.items()):
                timed, most = WARM_UP * engine.setting.length, 15 if engine.ours else 5
                pace = runs.Pace(seats, RAMP, timed, most)
                if is_new(workload):
                    pace = pace._replace(seats=seats // 2, ramp=0.3, timed=0.4)
                if not number:  # These wait for kernels to compile.
                    first = (
                        self._requests(cell, contender, 2 * seats),
                        runs.Pace(seats, 0.03, 0, 30),
                    )
                    result = engine.call(contender, runs.pair, *first, timeout=90)
                    engine.used[workload, contender] += result["bound"]["used"]
                requests = self._requests(cell, contender, round((3.5 + pace.timed) * pace.seats))
                result = engine.call(contender, runs.steady, requests, pace, timeout=90)
                engine.used[workload, contender] += result["used"]
            self.say(f"{engine.label} is warm; it was up at {started:.0f} s")
        except EngineError as error:
            self.say(str(error))

    def start_all(self, cells: list[Cell]) -> None:
        self._start_by = time.monotonic() + 0.6 * (self.deadline - time.monotonic())
        engines = dict.fromkeys(cell.engine for cell in cells)
        with ThreadPoolExecutor(len(engines) + 1) as pool:
            tokenized = pool.submit(self.tokenize, [cell.workload for cell in cells])
            list(pool.map(lambda engine: self.start(engine, cells, tokenized), engines))

    def _share(self, cell: Cell, contender: str, rounds_left: int, turnovers: float) -> tuple:
        """The arguments of a run, with its share of the requests that are left."""
        engine, seats, setting = cell.engine, self._seats(cell.engine), cell.engine.setting
        scale = 1 if engine.ours else 0.6  # Stock vLLM's slow runs would take most of the time.
        most = MOST_SECONDS * setting.slowness * scale
        pace = runs.Pace(seats, RAMP * scale, turnovers * setting.length * scale, most)
        left = len(self._traces[cell.workload]) - engine.used[cell.workload, contender]
        count = min(
            max(left // rounds_left, 3 * seats), (2.5 + 1.5 * pace.ramp + pace.timed) * seats
        )
        requests = self._requests(cell, contender, round(count))
        if len(requests) < 2 * seats:
            raise EngineError(f"{engine.label} has too few {cell.workload} left")
        return requests, pace

    def measure(self, cell: Cell, contender: str, rounds_left: int) -> None:
        engine, seats = cell.engine, self._seats(cell.engine)
        engine.hold_to(SETTINGS[cell.setting].cores)
        if cell.workload in workloads.NEWCOMERS:
            requests = self._requests(cell, contender, FIRST_TOKENS)
            plain = self._requests(cell._replace(workload="32-schemas"), "none", 2 * seats)
            arguments = (requests, plain, seats, MOST_WAIT)
            row = {"times": engine.call(contender, runs.first_tokens, *arguments, timeout=40)}
        else:
            arguments = self._share(cell, contender, rounds_left, self._arguments.turnovers)
            timeout = 20 + 4 * arguments[1].most_seconds
            row = engine.call(contender, runs.pair, *arguments, timeout=timeout)
            engine.used[cell.workload, contender] += row["bound"]["used"]
            if not row["free"]["rate"]:
                raise EngineError(f"{engine.label} wrote nothing: {row['free']['endings']}")
            row["kept"] = row["bound"]["rate"] / row["free"]["rate"]
        names = {"setting": cell.setting, "workload": cell.workload, "contender": contender}
        with self._arguments.results.open("a") as file:
            print(json.dumps({"run": self._run} | names | row), file=file)

    def profile(self, cell: Cell) -> None:
        """One more run with constraints, which is not counted."""
        arguments, engine = self._share(cell, OURS, 1, 1.5 * self._arguments.turnovers), cell.engine
        report = self._arguments.results.with_suffix(".profile.txt")
        with profiles.sampled(engine.pid, f"{cell.setting}, {cell.workload}", report):
            result = engine.call(OURS, runs.steady, *arguments, timeout=40)
        engine.used[cell.workload, OURS] += result["used"]

    def run(self, cells: list[Cell], until: float) -> None:
        """First rounds and profiles may go on past `until`, but nothing past the deadline."""
        jobs = []
        profiled = [
            cell
            for cell in cells
            if cell.engine.ours and f"{cell.setting}:{cell.workload}" in self._arguments.profile
        ]
        for number in range(max(cell.rounds for cell in cells)):
            for cell in cells:
                if rest := cell.contenders()[number:]:
                    left = rest.count(rest[0]) + (cell in profiled)
                    jobs.append((until if number else self.deadline, cell, rest[0], left))
            jobs += [(self.deadline, cell, None, 0) for cell in profiled if not number]
        for limit, cell, contender, left in jobs:
            if cell.engine.is_alive and time.monotonic() + 5 < limit:
                try:
                    self.measure(cell, contender, left) if contender else self.profile(cell)
                except EngineError as error:
                    self.say(str(error))


def setting_and_rounds(text: str) -> tuple[str, int]:
    name, _, rounds = text.partition(":")
    if name not in SETTINGS:
        raise argparse.ArgumentTypeError(f"the settings are {', '.join(SETTINGS)}")
    return name, int(rounds or 3)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.replay", description=replay.__doc__)
    add = parser.add_argument
    names = sorted({name for setting in SETTINGS.values() for name in setting.workloads})
    add("path", type=Path, help="the file that benchmarks.workloads wrote")
    add("results", type=Path, help="a JSON-lines file to add to; the logs go beside it")
    each = {"nargs": "*", "type": setting_and_rounds, "metavar": "SETTING[:ROUNDS]"}
    add("--structgen", **each, help=f"of {', '.join(SETTINGS)}; three rounds at most by default")
    add("--stock", **each, help="a round is one backend. With neither flag, both run everything")
    add("--only", nargs="+", choices=names, help="workloads")
    add("--turnovers", type=float, default=0.9, help="tokens timed, in mean requests a seat")
    add("--minutes", type=float, default=8.5, help="for everything")
    add("--profile", nargs="+", default=[], metavar="SETTING:WORKLOAD", help="needs py-spy")
    add("--seats", type=int, default=256, help="sequences at once")
    add("--memory", type=float, default=74, help="GiB of the GPU to use")
    add("--tiny", action="store_true", help="a tiny model, to try the script on the CPU harness")
    add("--ranks", type=Path, help="Llama 3's tokenizer.model, if llama-models is not installed")
    arguments = parser.parse_args()
    everything = [setting_and_rounds(name) for name in SETTINGS]
    if arguments.structgen is None and arguments.stock is None:
        arguments.structgen = arguments.stock = everything
    arguments.structgen, arguments.stock = arguments.structgen or [], arguments.stock or []
    cells = {f"{name}:{each}" for name in SETTINGS for each in SETTINGS[name].workloads}
    if unknown := set(arguments.profile) - cells:
        parser.error(f"--profile knows no {', '.join(unknown)}")
    if arguments.profile and not shutil.which("py-spy"):
        parser.error("--profile needs py-spy")
    return arguments


def main() -> None:
    began, arguments = time.monotonic(), parse_arguments()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    arguments.results.touch()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        cells = plan(arguments, folder)
        try:
            session = Replay(arguments, folder, cells, began)
            waiting = groups(cells, arguments.memory)
            while waiting and time.monotonic() + LATER_START / 2 < session.deadline:
                group = waiting.pop(0)
                session.start_all(group)
                now, share = time.monotonic(), len(group) / sum(map(len, [group, *waiting]))
                left = session.deadline - now - LATER_START * len(waiting)
                session.run(group, now + share * left)
                with ThreadPoolExecutor() as pool:
                    pool.map(Engine.stop, {cell.engine for cell in group})
                session.say(f"done with {', '.join(dict.fromkeys(c.setting for c in group))}")
        finally:
            for cell in cells:
                cell.engine.stop()
            with arguments.results.with_suffix(".log").open("ab") as file:
                for log in sorted(folder.glob("*.log")):
                    file.write(f"\n# {log.stem}\n".encode() + log.read_bytes()[-300_000:])
            results.show(results.read([arguments.results]))


if __name__ == "__main__":
    main()
