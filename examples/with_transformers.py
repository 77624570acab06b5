"""A constraint in transformers' own `generate`, without the engine."""

from transformers import AutoModelForCausalLM, AutoTokenizer

from structgen import GuidedDecodingParams, LogitsProcessor

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
model = AutoModelForCausalLM.from_pretrained(name)

prompts = ["The Moon landing was in the year ", "Is the sky blue? Answer: "]
constraints = [GuidedDecodingParams(regex="[0-9]{4}"), GuidedDecodingParams(choice=["yes", "no"])]
inputs = tokenizer(prompts, return_tensors="pt", padding=True)
processor = LogitsProcessor(constraints, tokenizer)
rows = model.generate(**inputs, max_new_tokens=8, logits_processor=[processor])
print(tokenizer.batch_decode(rows[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
