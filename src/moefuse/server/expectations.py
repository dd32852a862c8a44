"""From a request's tools and response format to what its answer must look like."""

import time
from collections.abc import Callable
from dataclasses import replace

from moefuse.hf.text import Expected, Tool
from moefuse.hf.text.formats import CallFormat
from moefuse.hf.text.grammar import GrammarError
from moefuse.server.errors import ApiError
from moefuse.server.fields import Json, invalid
from moefuse.server.schemas import Body, ChatBody, NamedTool, ResponseFormat

_SEARCH_SECONDS = 0.5


def expected_of(body: Body) -> Expected:
    schema = _schema(body.response_format)
    if not isinstance(body, ChatBody) or body.tool_choice == "none":
        return Expected(schema=schema)
    choice, tools = body.tool_choice, {}
    must_call = choice not in (None, "auto")
    for at, given in enumerate(each.function for each in body.tools or ()):
        if given.name in tools:
            raise invalid(f"tools[{at}].function.name", f"an earlier tool is {given.name} too")
        tools[given.name] = Tool(given.name, given.arguments, must_call or bool(given.strict))
    if isinstance(choice, NamedTool):
        if (name := choice.function.name) not in tools:
            raise invalid("tool_choice", f"{name} is not among the tools")
        return Expected({name: tools[name]}, must_call=True, is_parallel=False)
    if must_call and not tools:
        raise invalid("tool_choice", "a call is required, but there are no tools")
    is_parallel = body.parallel_tool_calls is not False
    return Expected(tools, must_call, is_parallel, None if must_call else schema)


def fitted(body: Body, expected: Expected, format: CallFormat | None) -> Expected:
    """A grammar decides where an answer begins and when it may end."""
    for name in "min_tokens", "ignore_eos", "continue_final_message":
        if getattr(body, name, None):
            if expected.is_constrained:
                raise invalid(name, "it does not go with a response format or constrained calls")
            return expected
    return replace(expected, holds_form=format is not None and format.needs_grammar)


def at_fault(
    body: Body, expected: Expected, compile: Callable[[Expected], object], error: GrammarError
) -> ApiError:
    """Tries the schemas one by one, for as long as a refusal is still quick."""
    parts = (
        {"response_format": Expected(schema=expected.schema)} if expected.schema is not None else {}
    )
    for at, each in enumerate(getattr(body, "tools", None) or ()):
        if tool := expected.tools.get(each.function.name):
            parts[f"tools[{at}].function.parameters"] = Expected({tool.name: tool}, must_call=True)
    path, deadline = "tools", time.monotonic() + _SEARCH_SECONDS
    for name, part in parts.items():
        try:
            if len(parts) == 1:
                raise error
            if time.monotonic() < deadline:
                compile(part)
        except GrammarError as own:
            path, error = name, own
            break
    return invalid(path, f"the schema cannot be enforced: {error}")


def _schema(format: ResponseFormat | None) -> Json | None:
    if format is None or format.type == "text":
        return None
    if format.type == "json_object":
        return {"type": "object"}
    if format.json_schema is None:
        raise invalid("response_format.json_schema", "Field required")
    return format.json_schema.schema_
