"""Checks that need a process of their own with SGLang in it: `python -m tests.sglang.probes`."""

import contextlib
import io
import json
from dataclasses import replace

from sglang.srt.entrypoints.openai.protocol import Tool
from sglang.srt.function_call.function_call_parser import FunctionCallParser
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import publish
from sglang.srt.server_args import ServerArgs

from structgen.sglang import doctor, seams
from structgen.sglang.tools import ROWS
from structgen.tool_formats import Tool as OurTool
from structgen.tool_formats import ToolUse
from tests.tool_formats.support import grammar_for, record, written

ARGUMENTS = {"city": "San José", "days": 3}
SCHEMA = record(city={"type": "string"}, days={"type": "integer"})
TOOLS = [Tool(type="function", function={"name": "weather", "parameters": SCHEMA})]
# SGLang's parsers of these insist on line breaks that the rows leave to the model.
WITH_LINE_BREAKS = {
    "qwen": f'<tool_call>\n{{"name": "weather", "arguments": {json.dumps(ARGUMENTS)}}}\n'
    "</tool_call>",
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
        text = WITH_LINE_BREAKS.get(name) or written(row, [("weather", ARGUMENTS)])
        matcher = grammar_for(ToolUse(row, [OurTool("weather", SCHEMA)], required=True)).matcher()
        _, calls = FunctionCallParser(TOOLS, name).parse_non_stream(text)
        read = [(each.name, json.loads(each.parameters)) for each in calls]
        found[name] = read == [("weather", ARGUMENTS)] and matcher.accept_bytes(text.encode())
    return found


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
    print(json.dumps(found))


if __name__ == "__main__":
    main()
