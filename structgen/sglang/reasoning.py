"""Shows SGLang's reasoning parser only what came before a constrained answer.

It looks for its markers in the whole reply, and would cut an answer that spells one.
"""

from math import inf
from typing import Any

from structgen.runtime import replies
from structgen.sglang.outputs import ANSWER_START
from structgen.sglang.routes import Exchange

# Parsers of a response template. They know where a JSON answer starts, and allow calls beside it.
TEMPLATES = ("beam", "response_template")
# These also read a frame around calls and free text, which a structural tag leaves in the answer.
_FRAMING = "apertus2509 cohere_command4 gigachat4 gpt-oss kimi_k3 minimax-append-think"
_NO_TEXT = "\ud800"  # which no tokenizer decodes to
Parts = tuple[str | None, str | None]  # reasoning and content


def wrap_init(original: Any) -> Any:
    def __init__(self: Any, model_type: Any = None, *args: Any, **kwargs: Any) -> None:
        original(self, model_type, *args, **kwargs)
        exchange: Exchange | None = replies.current.get()
        if exchange is None or model_type in TEMPLATES:
            return
        reader = _Reader(self.detector, exchange, model_type in _FRAMING.split())
        self.parse_non_stream, self.parse_stream_chunk = reader.whole, reader.piece
        self.parse_stream_end = reader.end

    return __init__


class _Reader:
    """Of one output. The Responses route makes it before the engine has had the request."""

    def __init__(self, detector: Any, exchange: Exchange, reads_frames: bool) -> None:
        self._detector = detector
        self._reads_frames = reads_frames
        self._exchange = exchange
        self._start: float | None = inf  # of the answer. None leaves all to the parser.
        self._length = 0  # of the text before the answer, so far
        self._held = ""  # text that may be the start of the opening marker
        self._in_answer = False

    def whole(self, text: str) -> Parts:
        outputs = self._exchange.outputs
        start = self._find_start(outputs.pop(0) if outputs else {}, text, finished=True)
        if start is None:
            return _parts(self._detector.detect_and_parse(text))
        before = text[: int(min(start, len(text)))]
        thought = _thought(self._detector.detect_and_parse(before)) if before else None
        return thought, text[len(before) :]

    def piece(self, text: str, finished: bool = False) -> Parts:
        if self._in_answer:
            return None, text
        text, self._held = self._held + text, ""
        if self._start == inf:
            told = next(iter(self._exchange.outputs), {})
            self._start = self._find_start(told, text, finished)
            if self._start == inf and ANSWER_START not in told:
                self._held = text
                return None, ""
        if self._start is None:
            return _parts(self._detector.parse_streaming_increment(text))
        before = text[: int(min(max(self._start - self._length, 0), len(text)))]
        thought = _thought(self._detector.parse_streaming_increment(before)) if before else None
        self._length += len(before)
        if self._length >= self._start:
            self._in_answer = True
            thought = (thought or "") + (self._flush() or "") or None
        return thought, text[len(before) :]

    def end(self) -> Parts:
        reasoning, content = self.piece("", finished=True) if self._held else (None, "")
        if self._start is None:
            last = self._detector.finish()
            return (reasoning or "") + last.reasoning_text, (content or "") + last.normal_text
        return None if self._in_answer else self._flush(), content

    def _flush(self) -> str | None:
        self._detector._force_nonempty_content = False  # It would send the reasoning again.
        return _thought(self._detector.finish())

    def _find_start(self, told: Any, text: str, finished: bool) -> float | None:
        """Infinite while it is not known."""
        kind = self._exchange.kind
        if kind is None or (kind == "structural_tag" and self._reads_frames):
            return None
        if ANSWER_START in told:
            # Before the answer, a call's opener is only mentioned. Not every parser takes None.
            self._detector.tool_start_token = _NO_TEXT
            return inf if (start := told[ANSWER_START]) is None else int(start)
        if kind != "structural_tag":
            return 0
        # No reasoning was waited for, but a tag's free text may still open with some.
        opening, text = self._detector.think_start_token, text.lstrip()
        if self._detector.in_reasoning or text.startswith(opening):
            return None
        return inf if opening.startswith(text) and not finished else 0


def _parts(result: Any) -> Parts:
    return result.reasoning_text, result.normal_text


def _thought(result: Any) -> str | None:
    return replies.all_reasoning(*_parts(result))
