import importlib.util

import pytest

from tests.vllm.engines import write_tiny_model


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
