import importlib.util
import pickle
import sys
import threading
import time
import traceback

import pytest
import torch
import transformers

from structgen.engine import LLM
from tests.engine.support import Person, greedy, guided, output


def test_a_closure_reads_the_model(llm):
    name = "hidden_size"
    assert llm.apply_model(lambda model: getattr(model.config, name)) == [32]


def test_tensors_come_back_whole(llm, tiny_model):
    def collect(model):
        weight = model.lm_head.weight
        return {"nested": [(weight.bfloat16(),)], "parameter": weight, "slice": weight[3, ::2]}

    (result,) = llm.apply_model(collect)
    weight = transformers.AutoModelForCausalLM.from_pretrained(tiny_model).lm_head.weight
    assert isinstance(result["parameter"], torch.nn.Parameter)
    assert torch.equal(result["parameter"], weight)
    assert torch.equal(result["nested"][0][0], weight.bfloat16())
    assert torch.equal(result["slice"], weight[3, ::2])
    assert result["slice"].untyped_storage().nbytes() == 16 * 4


def test_the_model_is_an_ordinary_one_between_steps(llm):
    (result,) = llm.generate("Ada is", greedy(5), use_tqdm=False)
    prompt = torch.tensor([result.prompt_token_ids])
    (own,) = llm.apply_model(lambda model: model.generate(prompt, max_new_tokens=5))
    assert own[0, prompt.shape[1] :].tolist() == result.outputs[0].token_ids


def test_a_change_to_the_weights_takes_effect(llm):
    def flip(model):
        model.lm_head.weight.neg_()

    before = output(llm, "Ada", greedy())
    llm.apply_model(flip)
    flipped = output(llm, "Ada", greedy())
    llm.apply_model(flip)
    assert flipped != before == output(llm, "Ada", greedy())


def test_an_output_layer_that_changes_its_width(tiny_model):
    with LLM(tiny_model, device="cpu", in_process=True) as llm:
        before = output(llm, "Ada", guided(json=Person))
        llm.apply_model(lambda model: model.resize_token_embeddings(999, mean_resizing=False))
        assert output(llm, "Ada", guided(json=Person)) == before
        llm.apply_model(lambda model: model.resize_token_embeddings(420))
        assert "shrunk" in output(llm, "Ada", greedy()).error


def test_collective_rpc(llm):
    def describe(worker, first, *, second):
        return worker.rank, first + second

    assert llm.collective_rpc(describe, args=(1,), kwargs={"second": 2}) == [(0, 3)]
    (model,) = llm.collective_rpc("get_model")
    assert type(model).__name__ == "LlamaForCausalLM"
    with pytest.raises(AttributeError, match="no_such_method"):
        llm.collective_rpc("no_such_method")
    with pytest.raises(TimeoutError):
        llm.collective_rpc(lambda worker: time.sleep(0.5), timeout=0.05)
    assert llm.collective_rpc(lambda worker: "next") == ["next"]


def test_an_exception_comes_with_its_traceback(llm):
    class Local(Exception):
        pass

    def stumble(model):
        raise Local("in the worker")

    with pytest.raises(Local, match="in the worker") as caught:
        llm.apply_model(stumble)
    assert "in stumble" in "".join(traceback.format_exception(caught.value))


def test_what_cannot_travel_is_an_error_and_the_engine_goes_on(llm):
    class Awkward(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")

    def raise_awkward(model):
        raise Awkward(1, 2)

    lock = threading.Lock()
    with pytest.raises(pickle.PicklingError, match="result cannot be pickled"):
        llm.apply_model(lambda model: threading.Lock())
    with pytest.raises(pickle.PicklingError, match="function or its arguments"):
        llm.apply_model(lambda model: lock)
    with pytest.raises(RuntimeError, match="Awkward: 1 and 2"):
        llm.apply_model(raise_awkward)
    with pytest.raises(RuntimeError, match="SystemExit"):
        llm.apply_model(lambda model: sys.exit(3))
    assert output(llm, "Ada", greedy()).token_ids


def test_a_function_from_a_module_that_the_worker_cannot_import(llm, tmp_path, monkeypatch):
    path = tmp_path / "by_path.py"
    path.write_text("def layers(model):\n    return len(model.model.layers)\n")
    spec = importlib.util.spec_from_file_location("by_path", path)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "by_path", module)
    spec.loader.exec_module(module)
    assert llm.apply_model(module.layers) == [2]
