"""The server option `warm_start`: schemas and tools to compile before the first request.

Each becomes a chat request and takes a real one's way, so that its constraint is the same text.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from structgen.constraint import Constraint
from structgen.vllm import settings
from structgen.vllm.front_end import options
from structgen.vllm.seams import NAME

_PARSER = f"{NAME}_tool_parser"  # a key of `additional_config`
_PARSER_ARGUMENTS = ("tool_call_parser", "tool_parser_plugin", "tool_strict_level")
_CONSTRAINING = {"tools", "response_format", "structured_outputs"}


def pass_on_the_tool_parser(engine_args_class: Any) -> None:
    original = engine_args_class.from_cli_args.__func__

    def from_cli_args(cls: Any, args: argparse.Namespace) -> Any:
        engine_args = original(cls, args)
        additional = engine_args.additional_config
        table = additional.get(NAME) if isinstance(additional, dict) else None
        if isinstance(table, dict) and table.get("warm_start"):
            parser = {name: getattr(args, name, None) for name in _PARSER_ARGUMENTS}
            engine_args.additional_config = additional | {_PARSER: parser}
        return engine_args

    engine_args_class.from_cli_args = classmethod(from_cli_args)


def requests(config: Any) -> list[tuple[str, Any]]:
    """Each with the name of where it comes from. Raises `ValueError` for a faulty entry."""
    entries = settings.table_of(config).get("warm_start") or []
    if isinstance(entries, str):
        entries = [entries]
    if not isinstance(entries, list):
        raise ValueError(f"warm_start must be a list of files, not {entries!r:.80}")
    found = []
    for index, entry in enumerate(entries):
        source = f"warm_start's {entry}" if isinstance(entry, str) else f"warm_start[{index}]"
        try:
            document = json.loads(Path(entry).read_bytes()) if isinstance(entry, str) else entry
            found += [(source, request) for request in _requests(document)]
        except Exception as error:
            raise ValueError(f"{source} cannot be used: {error}") from None
    return found


def _requests(document: Any) -> Iterator[Any]:
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

    bodies: list[dict[str, Any]]
    if isinstance(document, list):
        bodies = [{"tools": document, "tool_choice": choice} for choice in ("auto", "required")]
    elif not isinstance(document, dict):
        raise ValueError("it holds neither a schema, nor a list of tools, nor a request")
    elif document.keys() & _CONSTRAINING:
        bodies = [document]
    elif document.get("type") in ("json_schema", "json_object", "structural_tag"):
        bodies = [{"response_format": document}]
    else:
        bodies = [{"structured_outputs": {"json": document}}]
    for body in bodies:
        yield ChatCompletionRequest(**{"messages": []} | body)


def constraints(config: Any, tokenizer: Any) -> Iterator[tuple[str, Constraint]]:
    """This runs in the scheduler's process."""
    from vllm.parser.parser_manager import ParserManager
    from vllm.tool_parsers import ToolParserManager

    server = options.serving = options.ServerOptions.of(config)
    model, given = config.model_config, config.additional_config.get(_PARSER, {})
    if plugin := given.get("tool_parser_plugin"):
        ToolParserManager.import_tool_parser(plugin)
    parser = ParserManager.get_parser(
        tool_parser_name=given.get("tool_call_parser"),
        reasoning_parser_name=config.structured_outputs_config.reasoning_parser,
        enable_auto_tools=True,
        model_name=model.model,
        is_harmony=model.hf_config.model_type == "gpt_oss",
        tool_strict_level=given.get("tool_strict_level"),
        tokenizer=tokenizer,
    )
    for source, request in requests(config):
        if request.tools and not given.get("tool_call_parser"):
            raise ValueError(f"{source} holds tools, and the server has no --tool-call-parser")
        if parser is not None:
            request = parser(tokenizer, request.tools, model_config=model).adjust_request(request)
        if (structured := request.extract_structured_outputs()) is not None:
            yield (
                source,
                server.resolve(structured, options.without_describe(request.vllm_xargs))[1],
            )
