"""A constraint on a prompt that holds a picture."""

import json

import jsonschema

from tests.vllm.engines import request, sampling_params, start_engine

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "green", "blue"]}},
    "required": ["colour"],
}


def test_image_prompt(log_path):
    def ask(llm):
        from PIL import Image

        picture = {"type": "image_pil", "image_pil": Image.new("RGB", (64, 64), "blue")}
        question = {"type": "text", "text": "What colour is this?"}
        params = sampling_params(*request(json=SCHEMA, disable_any_whitespace=True)[1:])
        return (
            llm.chat([{"role": "user", "content": [picture, question]}], params)[0].outputs[0].text
        )

    settings = {
        "mm_processor_kwargs": {"do_image_splitting": False},
        "limit_mm_per_prompt": {"image": 1},
        "skip_mm_profiling": True,
    }
    with start_engine(MODEL, log_path, **settings) as engine:
        answer = json.loads(engine.run(ask))
    jsonschema.validate(answer, SCHEMA)
    assert answer == {"colour": "blue"}
