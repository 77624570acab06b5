import pytest

from structgen.engine import LLM
from tests.engine.models import SMOLLM2, save_tiny
from tests.engine.support import FAULT_BACKENDS


@pytest.fixture(scope="package")
def tiny_model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="package")
def llm(tiny_model):
    """The tiny model behind real processes, which know the faulty backends."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(FAULT_BACKENDS)
        engine = LLM(tiny_model, device="cpu", max_num_seqs=24, max_num_batched_tokens=128)
    with engine:
        yield engine


@pytest.fixture(scope="package")
def smollm2():
    with LLM(SMOLLM2, device="cpu", in_process=True) as engine:
        yield engine
