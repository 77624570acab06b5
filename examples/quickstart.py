"""A Pydantic model in, a valid object out."""

from pydantic import BaseModel, Field

from structgen import LLM, GuidedDecodingParams, SamplingParams


class Person(BaseModel):
    name: str = Field(max_length=40)
    age: int = Field(ge=0, le=130)
    city: str = Field(max_length=40)


messages = [{"role": "user", "content": "Ada is 36 and lives in London. Describe her in JSON."}]
params = SamplingParams(temperature=0, guided_decoding=GuidedDecodingParams(json=Person))

with LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    print(repr(llm.chat(messages, params)[0].outputs[0].parsed))
