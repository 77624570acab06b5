"""A request as the body that an OpenAI-compatible server takes, and its reply as an output."""

import base64
import dataclasses
import json
import mimetypes
import warnings
from collections.abc import Mapping
from typing import Any

from structgen.commands.verdicts import find_violation, loosened
from structgen.constraint import Constraint
from structgen.describe import description_of, with_description
from structgen.engine import CompletionOutput, FieldInfo
from structgen.engine.chat import with_media
from structgen.engine.media.sources import Modality, opened, path_of
from structgen.errors import ConstraintWarning
from structgen.fields import Token
from structgen.params import OPTIONS
from structgen.sampling_params import SamplingParams

INVALID = "the reply does not satisfy the constraint: "
NO_LOGPROBS = "the server gives no logprobs, which --confidence needs"
_NUM_LOGPROBS = 20  # the most that vLLM and OpenAI give by default
_ALWAYS_SENT = ("temperature", "top_p", "max_tokens")
_NOT_SENT = ("guided_decoding", "confidence", "retries", "jump_forward", "reasoning_end")
_DEFAULTS = SamplingParams()


def body_of(
    prompt: Mapping[str, Any], params: SamplingParams, constraint: Constraint | None
) -> dict[str, Any]:
    """Only what is set goes beyond OpenAI's own fields, since some servers refuse the rest."""
    described = constraint if prompt.get("describe") else None
    body: dict[str, Any] = {}
    if "messages" in prompt:
        messages = with_media(prompt["messages"], _media_part)
        body["messages"] = with_description(messages, described) if described else messages
        for message in body["messages"]:
            if isinstance(parts := message.get("content"), list) and len(parts) == 1:
                message["content"] = parts[0].get("text", parts)
        if prompt.get("chat_template_kwargs"):
            body["chat_template_kwargs"] = prompt["chat_template_kwargs"]
    elif prompt.get("multi_modal_data"):
        raise ValueError("a server takes media only through its chat template, so not with --raw")
    else:
        body["prompt"] = (f"{description_of(described)}\n\n" if described else "") + prompt[
            "prompt"
        ]
    for name, value in vars(params).items():
        if name in _ALWAYS_SENT or (name not in _NOT_SENT and value != getattr(_DEFAULTS, name)):
            body[name] = value
    return body | (_constraint_fields(constraint) if constraint else {})


def ask_for_logprobs(body: dict[str, Any]) -> None:
    is_chat = "messages" in body
    body |= {"logprobs": True, "top_logprobs": _NUM_LOGPROBS} if is_chat else {"logprobs": 5}


def _constraint_fields(constraint: Constraint) -> dict[str, Any]:
    kind, text = constraint.kind, constraint.text
    fields: dict[str, Any]
    if kind != "json":
        fields = {"structured_outputs": {kind: json.loads(text) if kind == "choice" else text}}
    elif (schema := json.loads(text)) == {"type": "object"}:
        fields = {"response_format": {"type": "json_object"}}
    else:
        wrapped = {"name": "answer", "schema": {} if schema is True else schema}
        fields = {"response_format": {"type": "json_schema", "json_schema": wrapped}}
    plain = Constraint(kind, text)
    if options := [name for name in OPTIONS if getattr(constraint, name) != getattr(plain, name)]:
        fields["vllm_xargs"] = {f"structgen_{name}": getattr(constraint, name) for name in options}
    return fields


def _media_part(modality: Modality, source: Any) -> dict[str, Any]:
    """The server cannot see this machine's files, and is never sent to fetch one."""
    url = source
    if not (isinstance(source, str) and source.lower().startswith("data:")):
        with opened(source, modality) as (_, file):
            content = base64.b64encode(file.read()).decode()
        kind = mimetypes.guess_type(path_of(source) or "")[0] or f"{modality}/*"
        url = f"data:{kind};base64,{content}"
    return {"type": f"{modality}_url", f"{modality}_url": {"url": url}}


def own_report(reply: Mapping[str, Any]) -> dict[str, Any]:
    """What a server that runs structgen says of the reply's one choice."""
    return dict((reply.get("structgen", {}).get("choices") or [{}])[0])


def output_of(
    reply: Mapping[str, Any], params: SamplingParams, constraint: Constraint | None
) -> CompletionOutput:
    """A reply counts as complete only once it has been checked against the constraint."""
    choice, report = reply["choices"][0], own_report(reply)
    message = choice.get("message") or {"content": choice["text"]}
    text = message.get("content") or ""
    if not isinstance(text, str):
        raise TypeError("the content is no text")
    reasoning = message.get("reasoning") or message.get("reasoning_content")
    if reasoning is None and params.reasoning_end and params.reasoning_end in text:
        reasoning, _, text = text.partition(params.reasoning_end)
        text = text.lstrip("\n")
    for warning in reply.get("structgen", {}).get("warnings", ()):
        warnings.warn(warning, ConstraintWarning, stacklevel=2)

    # Only the number of tokens is known, which the message for a cut-off output gives.
    num_tokens = (reply.get("usage") or {}).get("completion_tokens") or params.max_tokens or 0
    reason = choice.get("finish_reason")
    output = CompletionOutput(0, text, [0] * num_tokens, "length" if reason == "length" else "stop")
    output.reasoning, output.steered = reasoning, tuple(report.get("steered", ()))
    if message.get("refusal") or reason in ("content_filter", "error", "abort", "tool_calls"):
        return _failed(output, f"the server gave no answer: {message.get('refusal') or reason}")
    if constraint is not None:
        output._guided, output._constraint = params.guided_decoding, loosened(constraint)
        violation = find_violation(constraint, text)
        is_closed = constraint.kind == "json" and text.rstrip().endswith(("}", "]", '"'))
        if violation and reason != "length":
            return _failed(output, INVALID + violation)
        output.complete = not violation and (
            reason != "length" or is_closed or bool(output.steered)
        )
    if constraint is not None and not output.complete:
        output.fields = {}  # The text may not even be the start of a document.
    elif "fields" in report:
        output.fields = {key: FieldInfo.from_json(each) for key, each in report["fields"].items()}
    elif params.confidence:
        output._tokens = _tokens_of(choice.get("logprobs") or {})
        if text and not output._tokens:
            return _failed(output, NO_LOGPROBS)
        if any(each.probability is None for each in output.fields.values()):
            return _failed(output, "the server's logprobs, which --confidence needs, miss the text")
    return output


def _failed(output: CompletionOutput, error: str) -> CompletionOutput:
    return dataclasses.replace(output, finish_reason="error", error=error, complete=False)


def _tokens_of(logprobs: Mapping[str, Any]) -> list[Token]:
    def entry(data: Mapping[str, Any]) -> tuple[bytes, float]:
        return bytes(data.get("bytes") or data["token"].encode()), data["logprob"]

    steps = [
        (entry(step), [*map(entry, step.get("top_logprobs") or ())])
        for step in logprobs.get("content") or ()
    ]
    if "tokens" in logprobs:  # the completions route
        columns = logprobs["tokens"], logprobs["token_logprobs"], logprobs["top_logprobs"]
        steps = [
            ((token.encode(), own), [(other.encode(), each) for other, each in top.items()])
            for token, own, top in zip(*columns, strict=True)
        ]
    return [
        Token.from_logprobs(own, others) for own, others in steps if own[0] and own[1] is not None
    ]
