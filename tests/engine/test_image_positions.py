"""Models whose pictures are not plain causal tokens, driven at the worker with made-up pixels."""

import pickle

import pytest
import torch
import transformers

from structgen.engine.messages import Row
from structgen.engine.packed_runner import PackedRunner
from structgen.engine.plain_runner import PlainRunner
from tests.engine.models import SMALL

TEXT = {**SMALL, "vocab_size": 100, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
IMAGE = 90


def qwen2_vl():
    """A picture of 6 tokens takes 3 positions."""
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    config = transformers.Qwen2VLConfig(
        text_config={**TEXT, "rope_parameters": rope},
        vision_config={
            "depth": 1,
            "embed_dim": 16,
            "hidden_size": 32,
            "num_heads": 2,
            "patch_size": 2,
        },
        image_token_id=IMAGE,
        vision_start_token_id=91,
    )
    token_ids = [5, 91, *[IMAGE] * 6, 7, 8]
    inputs = {"pixel_values": torch.randn(24, 24), "image_grid_thw": torch.tensor([[1, 4, 6]])}
    return config, token_ids, inputs, "mm_token_type_ids"


def gemma3():
    """A picture's tokens see each other both ways."""
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.Gemma3Config(
        text_config={
            **TEXT,
            "sliding_window": 6,
            "layer_types": ["sliding_attention", "full_attention"],
        },
        vision_config={**vision, "num_attention_heads": 2, "image_size": 8, "patch_size": 2},
        mm_tokens_per_image=4,
        image_token_index=IMAGE,
    )
    token_ids = [5, 6, *[IMAGE] * 4, 7, 8]
    return config, token_ids, {"pixel_values": torch.randn(1, 3, 8, 8)}, "token_type_ids"


@pytest.mark.parametrize("runner_type", [PackedRunner, PlainRunner])
@pytest.mark.parametrize("make", [qwen2_vl, gemma3])
@torch.no_grad()
def test_logits_equal_those_of_generate(make, runner_type):
    torch.manual_seed(0)
    config, token_ids, inputs, types = make()
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for parameter in model.parameters():
        parameter.normal_(std=0.3)
    input_ids = torch.tensor([token_ids])
    inputs[types] = (input_ids == IMAGE).long()
    expected = model.generate(
        input_ids,
        **inputs,
        max_new_tokens=4,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )

    runner = runner_type(model)
    assert runner_type is PlainRunner or runner.obstacle(512) is None
    row = Row(0, 0, token_ids, media_inputs=pickle.dumps(inputs), blocks=[1])
    for step, logits in enumerate(expected.logits):
        torch.testing.assert_close(runner.forward([row]), logits, atol=1e-4, rtol=1e-4)
        runner.forward([Row(1, step, [9], blocks=[2])])
        row = Row(0, row.end, [int(logits.argmax())], blocks=[1])
    if runner_type is PackedRunner:
        copied = Row(2, len(token_ids) - 1, token_ids[-1:], blocks=[2], source=1)
        torch.testing.assert_close(
            runner.forward([copied]), expected.logits[0], atol=1e-4, rtol=1e-4
        )
