"""Checks that need a process of their own with SGLang in it: `python -m tests.sglang.probes`."""

import contextlib
import io
import json
from dataclasses import replace

from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest, Tool
from sglang.srt.function_call.function_call_parser import FunctionCallParser
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import publish
from sglang.srt.server_args import ServerArgs

from structgen import GuidedDecodingParams, Vocabulary, compile_grammar
from structgen.sglang import doctor, seams
from structgen.sglang.routes import Exchange
from structgen.sglang.tools import ROWS
from structgen.tool_formats import Tool as OurTool
from structgen.tool_formats import ToolUse
from tests.tool_formats.support import grammar_for, record, written
from tests.vllm.scripted import SAID

BYTES = Vocabulary([*(bytes([byte]) for byte in range(256)), None], [256])
ARGUMENTS = {"city": "San José", "days": 3}
SCHEMA = record(city={"type": "string"}, days={"type": "integer"})
TOOLS = [Tool(type="function", function={"name": "weather", "parameters": SCHEMA})]
# SGLang's parsers of these insist on blanks that the rows leave to the model.
WITH_BLANKS = {
    "qwen": f'<tool_call>\n{{"name": "weather", "arguments": {json.dumps(ARGUMENTS)}}}\n'
    "</tool_call>",
    "qwen4": "<tool_call>\n<function=weather>\n<parameter=city>\nSan José\n</parameter>\n"
    "<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>",
    "interns1": '<|action_start|> <|plugin|>\n{"name": "weather", "parameters": '
    f"{json.dumps(ARGUMENTS)}}}<|action_end|>",
    "glm": "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>San José</arg_value>\n"
    "<arg_key>days</arg_key>\n<arg_value>3</arg_value>\n</tool_call>",
}


def start(role, **flags):
    """Why the process would not start, or None."""
    try:
        publish(ServerArgs(model_path="dummy", device="cpu", **flags), role=role)
    except (ValueError, RuntimeError) as error:
        return str(error)
    return None


def report():
    with contextlib.redirect_stdout(io.StringIO()) as text:
        return doctor.report(), text.getvalue()


def read_calls():
    """A call as each row spells it, as the parser of that name now reads it."""
    found = {}
    for name, row in ROWS.items():
        text = WITH_BLANKS.get(name) or written(row, [("weather", ARGUMENTS)])
        matcher = grammar_for(ToolUse(row, [OurTool("weather", SCHEMA)], required=True)).matcher()
        _, calls = FunctionCallParser(TOOLS, name).parse_non_stream(text)
        read = [(each.name, json.loads(each.parameters)) for each in calls]
        found[name] = read == [("weather", ARGUMENTS)] and matcher.accept_bytes(text.encode())
    return found


def constrained(parser, thinks=False, **fields):
    """A chat request's exchange and sampling parameters, made as the route makes them."""
    request = ChatCompletionRequest(model="m", messages=SAID, tools=TOOLS, **fields)
    with (exchange := Exchange({})).as_current():
        made = FunctionCallParser(TOOLS, parser).get_structure_constraint(
            request.tool_choice, thinking_mode=thinks
        )
        return exchange, request.to_sampling_params([], {}, tool_call_constraint=made)


def without_a_row():
    """The calls read and the warnings: of a bad call, and of one that a document spells."""
    found = []
    for fields in ({}, {"response_format": {"type": "json_object"}}):
        exchange, _ = constrained("trinity", **fields)
        with exchange.as_current():
            text = WITH_BLANKS["qwen"].replace("3", '"three"')
            _, calls = FunctionCallParser(TOOLS, "trinity").parse_non_stream(text)
        found.append((len(calls), *exchange.warnings))
    return found


def thinks_before_a_forced_call():
    _, params = constrained("qwen4", thinks=True, tool_choice="required")
    grammar = compile_grammar(GuidedDecodingParams(structural_tag=params["structural_tag"]), BYTES)
    matcher = grammar.matcher()
    text = f"Hm.</think>\n\n{WITH_BLANKS['qwen4']}"
    return matcher.accept_bytes(text.encode()) and matcher.is_complete()


def main():
    load_plugins()
    found = {"starts": [start(role) for role in seams.ROLES], "doctor": report()}
    found["patched"] = [seam.target for seam in seams._applied]
    found["stock reads"] = read_calls()
    found["pipeline"] = start("tokenizer", grammar_backend="structgen", pp_size=2)

    first, *others = fitting = seams.ROLES["tokenizer"]
    seams.ROLES["tokenizer"] = (*others, replace(first, parameters="self"))
    found["drift"] = start("tokenizer", grammar_backend="structgen")
    found["drifted doctor"] = report()
    found["patched after drift"] = [seam.target for seam in seams._applied]
    seams.ROLES["tokenizer"] = fitting

    assert start("tokenizer", grammar_backend="structgen") is None
    found["we read"] = read_calls()
    found["without a row"] = without_a_row()
    found["thinks first"] = thinks_before_a_forced_call()
    print(json.dumps(found))


if __name__ == "__main__":
    main()
