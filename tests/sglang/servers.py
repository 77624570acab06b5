"""Real SGLang servers on a CPU, with every listener on loopback."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.vllm import scripted
from tests.vllm.processes import free_port

ROOT = Path(__file__).parents[2]
FLAGS = (
    "--host=127.0.0.1 --device=cpu --dtype=float32 --attention-backend=torch_native "
    "--load-format=dummy --served-model-name=scripted --max-total-tokens=4096 "
    "--context-length=1024 --mem-fraction-static=0.9 --skip-server-warmup --enable-response-store "
    "--grammar-backend=structgen --reasoning-parser=deepseek-v3 --tool-call-parser=qwen"
)
_START_SECONDS = 600


def environment(**more):
    folders = (ROOT / "tests/sglang/standins", ROOT / "tests/fault_backends", ROOT)
    paths = [*map(str, folders), os.environ.get("PYTHONPATH")]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "SGLANG_USE_CPU_ENGINE": "1",
        "SGLANG_CPU_OMP_THREADS_BIND": "0|1",  # or each rank needs a NUMA node
        "OMP_NUM_THREADS": "1",
        # Without the first, SGLang may find its own address by way of a public one.
        "SGLANG_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "DO_NOT_TRACK": "1",
        **more,
    }


class Server(scripted.Server):
    def fetch(self, path, body=None):
        return super().fetch(path, body).replace('"reasoning_content"', '"reasoning"')

    def generate(self, writes, **params):
        """On the native route."""
        self.script.write_text(writes, encoding="utf-8")
        body = {"text": "Go on.", "sampling_params": {"temperature": 0} | params}
        return json.loads(self.fetch("/generate", body))

    def is_up(self):
        with suppress(OSError, scripted.RefusedError):
            return bool(self.fetch("/v1/models"))
        return False


def _write_model(folder):
    scripted.write_model(folder)
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}  # one a rank
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | heads))


@contextmanager
def serve(*flags):
    with tempfile.TemporaryDirectory() as name:
        _write_model(folder := Path(name))
        server = Server(None, folder, free_port())
        server.flags = flags
        server.script.write_text("")
        command = [sys.executable, "-m", "tests.sglang.scripted", f"--model-path={folder}"]
        command += [f"--port={server.port}", *FLAGS.split(), *flags]
        # torch's TCP store would listen on every interface, whatever --host says.
        store = {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/store"}
        with server.log_path.open("w") as log:
            process = subprocess.Popen(
                command,
                env=environment(SCRIPTED_FOLDER=name, **store),
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not server.is_up():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise server.failure("SGLang did not come up.")
                time.sleep(0.5)
            yield server
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            print(server.log()[-6000:])
