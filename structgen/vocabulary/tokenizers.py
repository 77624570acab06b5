"""How each family of tokenizer spells bytes. Nothing here changes the tokenizer it is given."""

import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

# The bytes of the text tokens by id, and the ids of the special tokens by name.
Tokens = tuple[dict[int, bytes], dict[str, int]]

_BYTE_PIECE = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_SPACE_MARK = "\u2581"
# Protobuf merges what is appended to a message. This is SentencePiece's
# normalizer_spec {add_dummy_prefix: false, remove_extra_whitespaces: false}.
_VERBATIM = b"\x1a\x04\x18\x00\x20\x00"


def _byte_level_alphabet() -> dict[int, int]:
    """Byte-level BPE shows the unprintable bytes, in order, as the characters from U+0100."""
    hidden = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    return {0x100 + rank: byte for rank, byte in enumerate(hidden)} | dict.fromkeys(hidden, 0xFFFD)


_BYTE_LEVEL = _byte_level_alphabet()


def read_tokens(tokenizer: Any) -> Tokens:
    if (mistral := _mistral_core(tokenizer)) is not None:
        return _read_mistral(mistral)
    if not hasattr(tokenizer, "get_vocab"):
        raise TypeError(f"expected a Hugging Face tokenizer, not {type(tokenizer).__name__}")
    spell = _speller(tokenizer)
    pieces = {token_id: piece for piece, token_id in tokenizer.get_vocab().items()}
    text = {token_id: spell(piece) for token_id, piece in pieces.items()}
    special_ids = set(getattr(tokenizer, "all_special_ids", ()))
    for token_id, added in _added_tokens(tokenizer).items():
        pieces[token_id] = added.content
        text[token_id] = spell(added.content)
        if added.special:
            special_ids.add(token_id)
        elif spell is _byte_level and not _is_utf8(text[token_id]):
            # An added token is plain text that only looks like the byte-level alphabet.
            text[token_id] = added.content.encode()
    if (model := getattr(tokenizer, "sp_model", None)) is not None:
        special_ids.update(_control_ids(model))
    return text, {pieces[i]: i for i in special_ids if i in pieces}


def encoder_of(tokenizer: Any) -> Callable[[str], list[int]]:
    """Tokenise text as a continuation: no special tokens, and no dummy space in front."""
    if (mistral := _mistral_core(tokenizer)) is not None:
        if hasattr(mistral, "id_to_byte_piece"):
            return partial(mistral.encode, bos=False, eos=False)
        return _sentencepiece_encoder(mistral._model)
    if (backend := _rust_core(tokenizer)) is not None:
        return _RustEncoder(backend)
    if (model := getattr(tokenizer, "sp_model", None)) is not None:
        return partial(_encode_pieces, tokenizer, _sentencepiece_encoder(model, out_type=str))
    return partial(tokenizer.encode, add_special_tokens=False)


def _mistral_core(tokenizer: Any) -> Any:
    """The mistral-common tokenizer inside transformers' or vLLM's wrapper, if it is one."""
    for _ in range(3):
        tokenizer = getattr(tokenizer, "instruct_tokenizer", tokenizer)
        if hasattr(tokenizer, "n_words") and hasattr(tokenizer, "is_special"):
            return tokenizer
        tokenizer = getattr(tokenizer, "tokenizer", None)
    return None


def _rust_core(tokenizer: Any) -> Any:
    if hasattr(tokenizer, "get_added_tokens_decoder"):
        return tokenizer
    return getattr(tokenizer, "backend_tokenizer", None)


def _added_tokens(tokenizer: Any) -> dict[int, Any]:
    if hasattr(tokenizer, "get_added_tokens_decoder"):
        return dict(tokenizer.get_added_tokens_decoder())
    return dict(getattr(tokenizer, "added_tokens_decoder", {}))


def _read_mistral(core: Any) -> Tokens:
    ids = range(core.n_words)
    if hasattr(core, "id_to_byte_piece"):
        special_ids = set(range(core.num_special_tokens))
        text = {i: core.id_to_byte_piece(i) for i in ids if i not in special_ids}
    else:
        special_ids = _control_ids(core._model)
        text = {i: _sentencepiece(core.id_to_piece(i)) for i in ids}
    return text, {core.id_to_piece(i): i for i in special_ids}


def _control_ids(model: Any) -> set[int]:
    ids = range(model.get_piece_size())
    return {i for i in ids if model.is_control(i) or model.is_unknown(i)}


def _speller(tokenizer: Any) -> Callable[[str | bytes], bytes]:
    """The function from a piece to its bytes, as the tokenizer's decoder has it."""
    decoder = getattr(_rust_core(tokenizer), "decoder", None)
    if decoder is None:
        if hasattr(tokenizer, "sp_model"):
            return _sentencepiece
        return _byte_level if "\u0120" in tokenizer.get_vocab() else _plain
    steps = {step["type"]: step for step in _steps(json.loads(decoder.__getstate__()))}
    if "ByteLevel" in steps:
        return _byte_level
    if unknown := steps.keys() & {"WordPiece", "BPEDecoder", "CTC"}:
        raise ValueError(
            f"a tokenizer with a {unknown.pop()} decoder has no fixed bytes for a token; "
            "use byte-level BPE, SentencePiece or Tekken"
        )
    mark = " "
    if "Metaspace" in steps:
        mark = steps["Metaspace"]["replacement"]
    elif "Replace" in steps and steps["Replace"]["content"] == " ":
        mark = steps["Replace"]["pattern"].get("String", _SPACE_MARK)
    return partial(_sentencepiece, space=mark, byte_fallback="ByteFallback" in steps)


def _steps(config: Any) -> Iterator[dict[str, Any]]:
    """Every step of a normaliser, pre-tokenizer or decoder, inside sequences too."""
    if isinstance(config, dict):
        yield config
        for key in ("decoders", "normalizers", "pretokenizers"):
            for step in config.get(key, ()):
                yield from _steps(step)


def _plain(piece: str | bytes) -> bytes:
    return piece if isinstance(piece, bytes) else piece.encode()


def _byte_level(piece: str | bytes) -> bytes:
    if isinstance(piece, bytes):
        return piece
    try:
        return piece.translate(_BYTE_LEVEL).encode("latin-1")
    except UnicodeEncodeError:
        return piece.encode()


def _sentencepiece(
    piece: str | bytes, space: str = _SPACE_MARK, byte_fallback: bool = True
) -> bytes:
    if isinstance(piece, bytes):
        return piece
    if byte_fallback and _BYTE_PIECE.fullmatch(piece):
        return bytes.fromhex(piece[3:5])
    return piece.replace(space, " ").encode()


def _is_utf8(data: bytes) -> bool:
    return data.decode(errors="ignore").encode() == data


def _sentencepiece_encoder(model: Any, out_type: type = int) -> Callable[[str], Any]:
    copy = type(model)(model_proto=model.serialized_model_proto() + _VERBATIM)
    return partial(copy.encode, out_type=out_type)


def _encode_pieces(tokenizer: Any, split: Callable[[str], list[str]], text: str) -> list[int]:
    return list(tokenizer.convert_tokens_to_ids(split(text)))


class _RustEncoder:
    """Shares the tokenizer's model, behind a pipeline of its own that adds nothing to the text."""

    def __init__(self, backend: Any) -> None:
        from tokenizers import Tokenizer, models

        shell = Tokenizer(models.BPE())
        shell.normalizer = backend.normalizer
        shell.pre_tokenizer = backend.pre_tokenizer
        config = json.loads(shell.to_str())
        for step in (*_steps(config["normalizer"]), *_steps(config["pre_tokenizer"])):
            if step["type"] == "Prepend":
                step["prepend"] = ""
            elif step["type"] == "Metaspace":
                step["prepend_scheme"] = "never"
            elif step["type"] == "ByteLevel":
                step["add_prefix_space"] = False
            elif step["type"] == "Strip":
                step["strip_left"] = step["strip_right"] = False
        self._pipeline = Tokenizer.from_str(json.dumps(config))
        self._pipeline.model = backend.model
        added = _added_tokens(backend).items()
        self._added = {token.content: i for i, token in added if not token.special}
        longest_first = sorted(self._added, key=len, reverse=True)
        self._splitter = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def __call__(self, text: str) -> list[int]:
        token_ids: list[int] = []
        for index, part in enumerate(self._splitter.split(text)):
            if index % 2:
                token_ids.append(self._added[part])
            elif part:
                token_ids += self._pipeline.encode(part, add_special_tokens=False).ids
        return token_ids
