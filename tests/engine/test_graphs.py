"""The padded steps that CUDA graphs replay, run here without being recorded."""

from structgen.engine import LLM
from structgen.engine.graphs import DecodeGraphs
from tests.engine.models import save_tiny
from tests.engine.support import mixed_requests, outputs


def test_padded_steps_give_the_same_tokens(tmp_path, monkeypatch):
    monkeypatch.setattr(DecodeGraphs, "_record", lambda self, step: step)
    prompts, params = (each[:5] * 3 for each in mixed_requests())
    with LLM(
        save_tiny(tmp_path, "mistral", sliding_window=9), device="cpu", in_process=True
    ) as llm:
        expected = outputs(llm, prompts, params)
        llm.collective_rpc(lambda worker: worker.model_runner.use_graphs(128))
        with llm.stream("A neighbour that keeps the graphs in use", params[0]):
            assert outputs(llm, prompts, params) == expected
        (shapes,) = llm.collective_rpc(lambda worker: set(worker.model_runner.graphs.recorded))
        # Triton cannot run on a CPU, so the steps did without it.
        assert llm.collective_rpc(lambda worker: worker.model_runner.graphs.paged) == [False]
    assert len(shapes) > 1
