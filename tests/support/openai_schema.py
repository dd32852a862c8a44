"""Validates replies against OpenAI's published schema.

openai_schema.json is a part of openapi.json from github.com/openai/openai-openapi at f85dbe2
(Copyright OpenAI, MIT License), without its prose. To make it again:

    python -m tests.support.openai_schema openapi.json
"""

import functools
import json
import re
import sys
from pathlib import Path

import jsonschema

FILE = Path(__file__).with_suffix(".json")
_ROOTS = "CreateChatCompletionResponse", "CreateChatCompletionStreamResponse", "ErrorResponse"
_ROOTS += "CreateCompletionResponse", "ListModelsResponse", "ResponseStreamEvent"
# Of these unions, only the branches that the server may send are kept.
_BRANCHES = {
    "OutputItem": "OutputMessage|FunctionToolCall|ReasoningItem",
    "InputItem": "EasyInputMessage",
    "Tool": "FunctionTool",
    "ResponseStreamEvent": "Response(Created|InProgress|Completed|Incomplete|Failed|OutputItem.*"
    "|ContentPart.*|Text.*|ReasoningText.*|FunctionCallArguments.*)Event",
}
_PROSE = {"description", "example", "title", "discriminator"}


@functools.cache
def _validator(name):
    schema = {"$ref": f"#/$defs/{name}", "$defs": json.loads(FILE.read_text())}
    return jsonschema.Draft202012Validator(schema)


def check(name, reply):
    _validator(name).validate(reply)
    return reply


def _converted(value, are_names=False):
    if isinstance(value, list):
        return list(map(_converted, value))
    if not isinstance(value, dict):
        return value.replace("components/schemas", "$defs") if isinstance(value, str) else value
    kept = {
        key: _converted(each, not are_names and key == "properties")
        for key, each in value.items()
        if are_names or not (key in _PROSE or key.startswith("x-"))
    }
    return {"anyOf": [kept, {"type": "null"}]} if kept.pop("nullable", False) else kept


def _extract(schemas):
    found, waiting = {}, list(_ROOTS)
    while waiting:
        if (name := waiting.pop()) in found:
            continue
        schema = found[name] = _converted(schemas[name])
        for key in schema.keys() & {"oneOf", "anyOf"} if name in _BRANCHES else ():
            wanted = f".*/({_BRANCHES[name]})"
            schema[key] = [each for each in schema[key] if re.fullmatch(wanted, each["$ref"])]
        waiting += re.findall(r'"#/\$defs/([^"]+)"', json.dumps(schema))
    return found


if __name__ == "__main__":
    found = _extract(json.loads(Path(sys.argv[1]).read_text())["components"]["schemas"])
    lines = (f'"{name}":{json.dumps(found[name], separators=(",", ":"))}' for name in sorted(found))
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
