import importlib.util

import pytest

from tests.vllm.engines import write_tiny_model
from tests.vllm.processes import Remote, environment, in_fork
from tests.vllm.scripted import Launcher


@pytest.fixture(scope="session")
def needs_vllm():
    if importlib.util.find_spec("vllm") is None:
        pytest.skip("vLLM is not installed")


@pytest.fixture(scope="session")
def tiny_model(needs_vllm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny-model")
    write_tiny_model(folder)
    return str(folder)


@pytest.fixture(scope="module")
def log_path(needs_vllm, tmp_path_factory):
    return tmp_path_factory.mktemp("vllm") / "log"


@pytest.fixture(scope="package")
def fresh(needs_vllm, tmp_path_factory):
    """Calls a function in a fresh fork of a process that has imported vLLM, and no plugin."""

    def import_vllm():
        import vllm.entrypoints.llm
        import vllm.entrypoints.openai.responses.serving
        import vllm.v1.worker.gpu.model_runner  # noqa: F401

    with Remote(tmp_path_factory.mktemp("fresh") / "log", environment()) as remote:
        remote.call(import_vllm)
        yield lambda function: remote.call(in_fork, function)


@pytest.fixture(scope="package")
def launcher(needs_vllm, tmp_path_factory):
    """Starts servers whose model follows a script."""
    with Launcher(tmp_path_factory.mktemp("launcher") / "log") as started:
        yield started
