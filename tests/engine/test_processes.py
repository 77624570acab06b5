import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from structgen.engine import LLM, EngineDeadError
from structgen.sampling_params import SamplingParams
from tests.engine.support import greedy, is_running, output, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

ENDLESS = SamplingParams(max_tokens=500, ignore_eos=True, n=400)

UNGUARDED_SCRIPT = """
import sys, threading, time
from pydantic import BaseModel
from structgen import LLM, GuidedDecodingParams, SamplingParams

print("top of the script", flush=True)

class Door(BaseModel):
    open: bool

# An engine must outlive the thread that made it, as in a notebook or a web server.
engines = []
maker = threading.Thread(target=lambda: engines.append(LLM(sys.argv[1], device="cpu")))
maker.start()
maker.join()
(llm,) = engines
params = SamplingParams(temperature=0, guided_decoding=GuidedDecodingParams(json=Door))
print(type(llm.generate("Ada", params, use_tqdm=False)[0].outputs[0].parsed).__name__)
print(llm.apply_model(lambda model: Door(open=True)) == [Door(open=True)])
print(*(process.pid for process in llm._client.processes.values()), flush=True)
llm.apply_model(lambda model: sum(range(1 << 62)))
"""


def pids_of(llm):
    return {role: process.pid for role, process in llm._client.processes.items()}


def test_a_script_with_no_main_guard_and_no_process_outlives_it(tiny_model, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(UNGUARDED_SCRIPT)
    with subprocess.Popen([sys.executable, script, tiny_model], stdout=subprocess.PIPE) as parent:
        try:
            lines = [parent.stdout.readline().decode().strip() for _ in range(4)]
        finally:
            parent.kill()
    assert lines[:3] == ["top of the script", "Door", "True"]
    pids = lines[3].split()
    assert len(pids) == 2
    wait_until(lambda: not any(map(is_running, pids)), seconds=10)


@pytest.mark.parametrize("role", ["scheduler", "worker"])
def test_callers_hear_of_a_death_and_keep_what_was_done(llm, tiny_model, role):
    with LLM(tiny_model, device="cpu") as second:
        pids = pids_of(second)
        assert output(second, "Ada", greedy()) == output(llm, "Ada", greedy())

        def kill():
            wait_until(lambda: second.stats().generated_tokens > 1000)
            os.kill(pids[role], signal.SIGKILL)

        threading.Thread(target=kill).start()
        with pytest.raises(
            EngineDeadError, match=f"{role} process was ended by signal 9"
        ) as caught:
            second.generate(["Ada", "Bob"], [greedy(2), ENDLESS], use_tqdm=False)
        done, lost = caught.value.outputs
        assert len(done.outputs[0].token_ids) == 2 and lost is None
        with pytest.raises(EngineDeadError, match=role):
            second.stats()
        wait_until(lambda: not any(map(is_running, pids.values())), seconds=10)
    assert output(llm, "Ada", greedy()).token_ids


def test_closing_aborts_what_runs_and_ends_the_processes(tiny_model):
    llm = LLM(tiny_model, device="cpu")
    pids = pids_of(llm)
    stream = llm.stream("Ada", ENDLESS)
    next(stream)
    llm.close()
    assert not any(map(is_running, pids.values()))
    list(stream)
    assert stream.result.outputs[-1].finish_reason == "abort"
    with pytest.raises(EngineDeadError, match="closed"):
        llm.generate("Ada", use_tqdm=False)


def test_the_last_reference_closes_the_engine(tiny_model):
    before = set(threading.enumerate())
    llm = LLM(tiny_model, device="cpu", in_process=True)
    (thread,) = (each for each in set(threading.enumerate()) - before if "engine" in each.name)
    output(llm, "Ada", greedy())
    del llm
    assert not thread.is_alive()


def test_a_model_that_does_not_load_raises_its_own_error(tiny_model):
    with pytest.raises(ValueError, match="max_model_len is 9999, and the model has 512"):
        LLM(tiny_model, device="cpu", max_model_len=9999)
    with pytest.raises(FileNotFoundError, match="no model folder"):
        LLM(tiny_model + "-missing")
    with pytest.raises(ValueError, match="dtype must be one of"):
        LLM(tiny_model, dtype="int3")


def test_the_lines_between_the_processes_have_no_address(llm):
    unix = {}
    for line in Path("/proc/net/unix").read_text().splitlines()[1:]:
        inode, *address = line.split()[6:]
        unix[f"socket:[{inode}]"] = address
    for pid in pids_of(llm).values():
        files = [
            os.readlink(path) for path in Path(f"/proc/{pid}/fd").iterdir() if int(path.name) > 2
        ]
        sockets = [name for name in files if name.startswith("socket:")]
        assert sockets and all(unix.get(name) == [] for name in sockets)
