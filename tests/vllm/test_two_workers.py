"""Each worker keeps a mask table of its own."""

import json

import jsonschema
import pytest

from tests.vllm.engines import PERMUTATION, RECORD, request, slow, start_engine
from tests.vllm.processes import environment, serve


@pytest.mark.parametrize(
    ("variables", "settings"),
    [
        pytest.param({}, {"tensor_parallel_size": 2}, id="tensor"),
        pytest.param(
            {"STRUCTGEN_VLLM_PLAIN_ROWS": "1"}, {"tensor_parallel_size": 2}, id="rows", marks=slow
        ),
        pytest.param({}, {"pipeline_parallel_size": 2}, id="pipeline", marks=slow),
    ],
)
def test_two_workers(tiny_model, log_path, variables, settings):
    schemas = [RECORD, PERMUTATION] * 3
    requests = [
        request(json=schema, seed=seed, disable_any_whitespace=True)
        for seed, schema in enumerate(schemas)
    ]
    with start_engine(tiny_model, log_path, environment(**variables), **settings) as engine:
        *outputs, _ = engine.generate(*requests, request(max_tokens=10))
        tables = engine.run(lambda llm: llm.collective_rpc("has_mask_table"))
    for schema, output in zip(schemas, outputs, strict=True):
        jsonschema.validate(json.loads(output.text), schema)
    assert tables == [not variables and "tensor_parallel_size" in settings, not variables]


@slow
def test_two_schedulers(tiny_model, log_path):
    import openai

    arguments = ["--data-parallel-size=2", "--api-server-count=2", "--max-model-len=128"]
    body = {"structured_outputs": {"json": PERMUTATION, "disable_any_whitespace": True}}
    with serve(tiny_model, arguments, log_path, environment()) as server:
        transport = openai.DefaultHttpxClient(trust_env=False)
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", http_client=transport)
        for rank in "0101":
            reply = client.completions.create(
                model=tiny_model,
                prompt="Go:",
                extra_body=body,
                extra_headers={"X-data-parallel-rank": rank},
            )
            jsonschema.validate(json.loads(reply.choices[0].text), PERMUTATION)
