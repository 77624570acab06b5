"""`vllm serve` with a model that wants to write a given text, and what its clients then get.

Servers are forks of one process that has imported vLLM, so each starts in a few seconds.
"""

import json
import os
import re
import signal
import sys
import tempfile
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from tests.vllm.processes import Remote, environment, free_port, wait_until_healthy

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
SAID = [{"role": "user", "content": "Go on."}]
CHAT, COMPLETIONS, RESPONSES, MESSAGES = "chat/completions", "completions", "responses", "messages"
BODIES = {
    CHAT: {"messages": SAID, "max_tokens": 120},
    COMPLETIONS: {"prompt": "Go on.", "max_tokens": 120},
    RESPONSES: {"input": "Go on.", "max_output_tokens": 120},
    MESSAGES: {"messages": SAID, "max_tokens": 120},
}
# A request's `chat_template_kwargs` may give the `opening` of the assistant's turn.
TEMPLATE = "{% for m in messages %}{{ m.content }}\n{% endfor %}{{ opening }}"


def write_model(folder, markers=MARKERS, special=()):
    """A real tokenizer with tokens added for the markers, and the shape of a tiny model."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.add_tokens(list(markers))
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    write_config(folder, len(tokenizer), tokenizer.eos_token_id)


def write_config(folder, vocab_size, eos_token_id):
    from transformers import LlamaConfig

    LlamaConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=vocab_size,
        eos_token_id=eos_token_id,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=1,
    ).save_pretrained(folder)


def _import_vllm():
    import cpu_harness.scripted  # noqa: F401
    import vllm.entrypoints.cli.main
    import vllm.entrypoints.cli.serve
    import vllm.entrypoints.openai.responses.serving
    import vllm.model_executor.models.llama
    import vllm.v1.worker.gpu.model_runner  # noqa: F401

    from structgen.vllm import patching, seams

    patching.check(seams.SERVING)  # This imports what the plugin patches, and patches nothing.


def _fork_server(arguments, log_path, before):
    if pid := os.fork():
        return pid
    try:
        os.setsid()
        log = os.open(log_path, os.O_WRONLY | os.O_CREAT)
        os.dup2(log, 1), os.dup2(log, 2)
        before()
        from vllm.entrypoints.cli.main import main

        sys.argv = ["vllm", "serve", *arguments]
        main()
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)


class Launcher(Remote):
    def __init__(self, log_path):
        super().__init__(log_path, environment(VLLM_WORKER_MULTIPROC_METHOD="fork"))
        self.call(_import_vllm)

    @contextmanager
    def serve(self, *flags, write=write_model, before=lambda: None):
        """`write(folder)` makes the model, and `before()` runs in the server before its plugins."""
        with tempfile.TemporaryDirectory() as folder:
            self.call(write, folder)
            server = Server(self, Path(folder), free_port())
            server.script.write_text("")
            arguments = [folder, "--host=127.0.0.1", f"--port={server.port}", "--dtype=float32"]
            arguments += ["--enforce-eager", "--load-format=dummy", "--served-model-name=scripted"]
            arguments += ["--worker-cls=cpu_harness.scripted.ScriptedWorker", "--max-num-seqs=8"]
            server.pid = self.call(_fork_server, [*arguments, *flags], server.log_path, before)
            try:
                wait_until_healthy(server)
                yield server
            finally:
                with suppress(ProcessLookupError, RuntimeError):
                    os.killpg(server.pid, signal.SIGKILL)
                    self.call(os.waitpid, server.pid, 0)


class RefusedError(Exception):
    """Its text starts with the status."""


@dataclass
class Reply:
    """The first choice. `calls` are pairs of a name and the arguments' text."""

    text: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)
    cut: bool = False
    told: dict | None = None

    def parsed_calls(self):
        return [(name, json.loads(arguments)) for name, arguments in self.calls]


class Server:
    def __init__(self, launcher, folder, port):
        self._launcher, self.port, self.url = launcher, port, f"http://127.0.0.1:{port}"
        self.script, self.log_path = folder / "script", folder / "log"

    def has_ended(self):
        return self._launcher.call(os.waitpid, self.pid, os.WNOHANG)[0] != 0

    def log(self):
        return self.log_path.read_text(errors="replace")

    def failure(self, what):
        return RuntimeError(f"{what}\nIts log ends:\n{self.log()[-6000:]}")

    def fetch(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json"}
        )
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(request, timeout=300) as response:
                return response.read().decode()
        except urllib.error.HTTPError as error:
            raise RefusedError(f"{error.code} {error.read().decode()}") from None

    def ask(self, writes, route=CHAT, stream=False, **body):
        self.script.write_text(writes, encoding="utf-8")
        body = {"model": "scripted", "temperature": 0, "stream": stream} | BODIES[route] | body
        data, reply = self.fetch(f"/v1/{route}", body), Reply()
        for event in map(
            json.loads, re.findall(r"^data: (\{.*)", data, re.M) if stream else [data]
        ):
            if error := event.get("error") or (event if event.get("type") == "error" else None):
                raise RefusedError(f"{error.get('code')} {error['message']}")
            reply.told = event.get("structgen", reply.told)
            _READERS[route](reply, event)
        return reply

    def ask_both_ways(self, writes, route=CHAT, **body):
        """The whole reply, which a streamed one must equal but for blanks around the reasoning."""
        whole, streamed = (self.ask(writes, route, stream, **body) for stream in (False, True))
        for reply in (whole, streamed):
            reply.reasoning = reply.reasoning.strip()
            if not reply.cut:
                reply.calls = [[name, json.dumps(value)] for name, value in reply.parsed_calls()]
        assert whole == streamed, f"{whole} was streamed as {streamed}"
        return whole


def _read_choices(reply, event):
    for choice in event["choices"]:
        if choice["index"]:
            continue
        part = choice.get("delta") or choice.get("message") or {"content": choice.get("text")}
        reply.text += part.get("content") or ""
        reply.reasoning += part.get("reasoning") or ""
        reply.cut |= choice.get("finish_reason") == "length"
        for number, call in enumerate(part.get("tool_calls") or ()):
            if (index := call.get("index", number)) == len(reply.calls):
                reply.calls.append(["", ""])
            function = call.get("function") or {}
            reply.calls[index][0] += function.get("name") or ""
            reply.calls[index][1] += function.get("arguments") or ""


def _read_response(reply, event):
    kind = event.get("type", "")
    if kind == "response.output_text.delta":
        reply.text += event["delta"]
    elif kind == "response.reasoning_text.delta":
        reply.reasoning += event["delta"]
    elif kind in ("response.completed", "response.incomplete"):
        reply.cut = event["response"]["status"] != "completed"
    items = [event["item"]] if kind == "response.output_item.done" else []
    if not kind:
        items, reply.cut = event["output"], event["status"] != "completed"
    for item in items:
        if item["type"].endswith("_call"):
            arguments = json.dumps(item["input"]) if "input" in item else item["arguments"]
            reply.calls.append([item["name"], arguments])
        elif not kind:
            text = "".join(part["text"] for part in item["content"])
            setattr(reply, "text" if item["type"] == "message" else "reasoning", text)


def _read_message(reply, event):
    parts = event.get("content") or [event.get("content_block") or event.get("delta") or {}]
    for part in parts:
        reply.text += part.get("text") or ""
        reply.reasoning += part.get("thinking") or ""
        if part.get("type") == "tool_use":
            reply.calls.append([part["name"], json.dumps(part["input"])])
        elif piece := part.get("partial_json"):
            reply.calls[-1][1] = reply.calls[-1][1].removeprefix("{}") + piece
    reply.cut |= "max_tokens" in (event.get("stop_reason"), parts[0].get("stop_reason"))


_READERS = {
    CHAT: _read_choices,
    COMPLETIONS: _read_choices,
    RESPONSES: _read_response,
    MESSAGES: _read_message,
}
