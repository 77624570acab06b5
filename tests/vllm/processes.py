"""Real vLLM in processes of its own, so that neither it nor its patches enter pytest's."""

import os
import signal
import socket
import subprocess
import sys
import time
import traceback
import urllib.request
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

import cloudpickle

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
TIMEOUT = 900


def environment(mode="torch", **variables):
    """For a process that runs vLLM through the CPU harness, with the fault backends installed."""
    paths = [ROOT, HERE / "harness", ROOT / "tests" / "fault_backends"]
    env = {name: value for name, value in os.environ.items() if not name.startswith("VLLM_")}
    env.pop("TRITON_INTERPRET", None)
    env |= {
        "CPU_HARNESS": mode,
        "PYTHONPATH": os.pathsep.join([*map(str, paths), *filter(None, [env.get("PYTHONPATH")])]),
        "PYTHONUNBUFFERED": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "120",
        "TORCHDYNAMO_DISABLE": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
    }
    if mode == "triton":
        env["TRITON_INTERPRET"] = "1"
    return env | variables


class Process:
    def __init__(self, arguments, log_path, env, **popen):
        self._log_path = log_path
        with log_path.open("w") as log:
            self.popen = subprocess.Popen(
                [sys.executable, *arguments],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                **popen,
            )

    def log(self):
        return self._log_path.read_text(errors="replace")

    def has_ended(self):
        return self.popen.poll() is not None

    def failure(self, what):
        return RuntimeError(f"{what}\nIts log ends:\n{self.log()[-6000:]}")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.popen.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.popen.wait(10)
        with suppress(ProcessLookupError):
            os.killpg(self.popen.pid, signal.SIGKILL)
        self.popen.wait()


class Remote(Process):
    """A Python process that runs the functions it is sent."""

    def __init__(self, log_path, env):
        self._pipe, theirs = Pipe()
        with theirs:
            arguments = ["-m", __name__, str(theirs.fileno())]
            super().__init__(arguments, log_path, env, pass_fds=[theirs.fileno()])

    def call(self, function, *args, **kwargs):
        self._pipe.send_bytes(cloudpickle.dumps((function, args, kwargs)))
        try:
            if not self._pipe.poll(TIMEOUT):
                raise self.failure("The process gave no answer.")
            succeeded, result = cloudpickle.loads(self._pipe.recv_bytes())
        except (EOFError, ConnectionError):
            raise self.failure("The process died.") from None
        if not succeeded:
            raise self.failure(result)
        return result


def answer(pipe, function, args, kwargs):
    try:
        reply = cloudpickle.dumps((True, function(*args, **kwargs)))
    except BaseException:
        reply = cloudpickle.dumps((False, traceback.format_exc()))
    pipe.send_bytes(reply)


def in_fork(function):
    """Call it in a copy of this process, which is left as it was."""
    ours, theirs = Pipe()
    if (child := os.fork()) == 0:
        answer(theirs, function, (), {})
        os._exit(0)
    theirs.close()
    succeeded, result = cloudpickle.loads(ours.recv_bytes())
    os.waitpid(child, 0)
    if not succeeded:
        raise RuntimeError(result)
    return result


@contextmanager
def serve(model, arguments, log_path, env):
    """`vllm serve` on a free loopback port. The process has its address as `.url`."""
    port = free_port()
    command = ["-m", "vllm.entrypoints.cli.main", "serve", model, "--host", "127.0.0.1"]
    command += ["--port", str(port), "--dtype", "float32", "--enforce-eager", *arguments]
    with Process(command, log_path, env) as server:
        server.url = f"http://127.0.0.1:{port}"
        wait_until_healthy(server)
        yield server


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until_healthy(server):
    deadline = time.monotonic() + TIMEOUT
    while not is_healthy(server):
        if server.has_ended() or time.monotonic() > deadline:
            raise server.failure("vllm serve did not come up.")
        time.sleep(0.3)


def client_of(server):
    import openai

    transport = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(
        base_url=f"{server.url}/v1", api_key="none", max_retries=0, http_client=transport
    )


def is_healthy(server):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        direct.open(f"{server.url}/health", timeout=30).close()
    except OSError:
        return False
    return True


if __name__ == "__main__":
    with Connection(int(sys.argv[1])) as connection, suppress(EOFError):
        while True:
            answer(connection, *cloudpickle.loads(connection.recv_bytes()))
