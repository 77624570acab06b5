import pytest
import torch
import transformers

from structgen.engine import LLM
from tests.engine.models import save_tiny
from tests.engine.support import SHARED, tokens_read

LABELS = ["red", "red fox", "green", "Zürich", "<|end|>"]
PROMPTS = ["Ada is", "The quick brown fox jumps over the lazy dog, and xqzzy then it", SHARED[:33]]


@torch.no_grad()
def expected(folder, prompt):
    """Each spelling with its end, in a forward pass of its own."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    start = tokenizer.encode(prompt) if isinstance(prompt, str) else prompt

    def score(text):
        own = [*tokenizer.encode(text, split_special_tokens=True), tokenizer.eos_token_id]
        logits = model(torch.tensor([start + own])).logits[0, len(start) - 1 : -1]
        return logits.log_softmax(-1)[range(len(own)), own].sum()

    scores = torch.tensor([[score(space + label) for space in ("", " ")] for label in LABELS])
    return dict(zip(LABELS, scores.double().logsumexp(1).softmax(0).tolist(), strict=True))


def test_probabilities_are_those_of_whole_labels(llm, tiny_model):
    for prompt, result in zip(PROMPTS, llm.classify(PROMPTS, LABELS), strict=True):
        wanted = expected(tiny_model, prompt)
        assert result.probabilities == pytest.approx(wanted, rel=1e-3, abs=0)
        assert list(result.probabilities) == LABELS
        assert result.label == max(wanted, key=wanted.get)


def test_a_model_that_runs_in_cohorts(tmp_path):
    folder = save_tiny(tmp_path, "lfm2", layer_types=["conv", "full_attention"])
    with LLM(folder, device="cpu", in_process=True) as llm:
        (result,) = llm.classify("Ada is", LABELS, use_tqdm=False)
    assert result.probabilities == pytest.approx(expected(folder, "Ada is"), rel=1e-3, abs=0)


@pytest.mark.parametrize("caching", [True, False])
def test_the_prompt_is_read_once(tiny_model, caching):
    many = [f"{number}" for number in range(10)]
    options = {"enable_prefix_caching": caching, "max_num_seqs": 4}
    with LLM(tiny_model, device="cpu", in_process=True, **options) as llm:
        sizes = tokens_read(llm)
        llm.classify(SHARED, many, use_tqdm=False)
    assert len(SHARED) < sum(sizes) <= len(SHARED) + 5 * len(many)


def test_a_real_model(smollm2):
    prompts = [
        [{"role": "user", "content": f"What is the capital of {country}? Answer with one word."}]
        for country in ("France", "Japan")
    ]
    results = smollm2.classify(prompts, ["Tokyo", "Paris", "Par"], use_tqdm=False)
    assert [result.label for result in results] == ["Paris", "Tokyo"]


def test_a_bad_prompt_fails_alone(llm):
    good, none, long = llm.classify(["Ada", None, [5] * 510], ["red fox", "x y z"], use_tqdm=False)
    assert sum(good.probabilities.values()) == pytest.approx(1)
    assert (none.label, none.probabilities) == (None, {}) and "NoneType" in none.error
    assert "longest label" in long.error
    with pytest.raises(ValueError, match="prompt is empty"):
        llm.classify("", LABELS, use_tqdm=False)


@pytest.mark.parametrize(
    ("bad", "message"),
    [("yes", "a list"), ([], "a list"), (["a", "a"], "twice"), (["a", ""], "empty"), ([1], "text")],
)
def test_bad_labels_are_named(llm, bad, message):
    with pytest.raises(ValueError, match=message):
        llm.classify("Ada", bad)
