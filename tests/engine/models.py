"""Tiny random models with a tokenizer of their own, so that nothing is downloaded."""

import copy
import json
from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
GPT2 = "openai-community/gpt2"

CHAT_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
    "{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
    "{% if close_thinking %}<think>\n\n</think>\n\n{% endif %}"
)
_RECORD = {"name": "Ada", "age": 36, "city": "Zürich", "tags": ["red", "green"], "open": True}
_CORPUS = [
    json.dumps(_RECORD),
    json.dumps(_RECORD, indent=2, ensure_ascii=False),
    json.dumps(_RECORD, separators=(",", ":")),
    "The quick brown fox jumps over the lazy dog, and then it rests by the river for a while.",
    'customer identification number, shipping address, total amount >{" >\n\n >. >>',
]

SMALL = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 512,
    # Large weights, so that a token's context really decides what follows it.
    "initializer_range": 0.3,
    "tie_word_embeddings": False,
}


@cache
def tokenizer():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=420,
        special_tokens=["<|end|>", "<|turn|>", "[THINK]", "[/THINK]"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(_CORPUS, trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|end|>", pad_token="<|end|>", chat_template=CHAT_TEMPLATE
    )


def tiny_config(model_type="llama", **changes):
    """The logits are wider than the tokenizer, and no multiple of 32."""
    sizes = {"vocab_size": len(tokenizer()) + 37, "eos_token_id": 0, "bos_token_id": None}
    settings = {**SMALL, **sizes, "pad_token_id": 0, **changes}
    settings = {name: value for name, value in settings.items() if value is not ...}
    return transformers.AutoConfig.for_model(model_type, **settings)


def save_tiny(folder, model_type="llama", **changes):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(tiny_config(model_type, **changes))
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def save_tiny_audio(folder):
    """Qwen2-Audio's architecture and processor, shrunk to hear two seconds."""
    own = copy.deepcopy(tokenizer())
    own.add_tokens(["<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"], special_tokens=True)
    config = transformers.Qwen2AudioConfig(
        text_config=tiny_config("qwen2").to_dict(),
        audio_config={"d_model": 16, "encoder_ffn_dim": 16, "encoder_layers": 1}
        | {"encoder_attention_heads": 2, "num_mel_bins": 16, "max_source_positions": 100},
        audio_token_index=own.convert_tokens_to_ids("<|AUDIO|>"),
    )
    torch.manual_seed(0)
    model = transformers.Qwen2AudioForConditionalGeneration(config)
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and "embed_positions" not in name:
            parameter.data.normal_(std=0.3)
    model.save_pretrained(folder)
    features = transformers.WhisperFeatureExtractor(feature_size=16, chunk_length=2)
    transformers.Qwen2AudioProcessor(features, own).save_pretrained(folder)
    return str(folder)


def save_tiny_vlm(folder, name=SMOLVLM):
    """SmolVLM's architecture and processor, shrunk. Its processor files are a download."""
    config = transformers.AutoConfig.from_pretrained(name)
    config.text_config.update(SMALL)
    config.vision_config.update(
        {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
        | {"num_attention_heads": 2, "image_size": 64, "initializer_range": 0.3}
    )
    config.scale_factor = 2
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    model.save_pretrained(folder)
    processor = transformers.AutoProcessor.from_pretrained(name)
    processor.image_seq_len = 4
    processor.image_processor.size = {"longest_edge": 128}
    processor.image_processor.max_image_size = {"longest_edge": 64}
    if name == SMOLVLM2:
        processor.video_processor.size = {"longest_edge": 128}
        processor.video_processor.max_image_size = {"longest_edge": 64}
    processor.save_pretrained(folder)
    return str(folder)
