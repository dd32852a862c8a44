"""Tools, structured output and reasoning, on each of the three APIs."""

import itertools
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
import torch

from tests.support.openai_schema import check
from tests.support.serving import KEY, scripted, wait_until
from tests.support.weather import REPORT, THOUGHT, weather_server

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": "Tells it.", "parameters": CITY}
TOOLS = [{"type": "function", "function": FUNCTION}]
CLOCK = {"type": "function", "function": {"name": "get_time"}}
ASKED = [{"role": "user", "content": "How warm are Paris and Oslo?"}]
CITIES = [{"city": "Paris"}, {"city": "Oslo"}]
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
QUICK = {"enable_thinking": False}


class Report(pydantic.BaseModel):
    city: str
    celsius: int


class Pick(pydantic.BaseModel, extra="forbid"):
    name: str = pydantic.Field(max_length=4)
    size: Literal["S", "M"] | None
    counts: list[pydantic.conint(ge=0, le=99)] = pydantic.Field(max_length=2)


def shaped(schema):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    }


@pytest.fixture(scope="module")
def random_model(tmp_path_factory):
    torch.manual_seed(0)
    with weather_server(tmp_path_factory.mktemp("model")) as server:
        server.client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0)
        yield server


@pytest.fixture
def served(random_model):
    with random_model.script():
        yield random_model


def post(server, route, **fields):
    response = server.http.post(route, json=fields)
    assert response.status_code == 200, response.text
    if not fields.get("stream"):
        return response.json()
    events = re.findall(r"(?:event: (.*)\n)?data: (\{.*)\n\n", response.text)
    assert all(name == json.loads(data).get("type", "") for name, data in events)
    return [json.loads(data) for _, data in events]


def choices(server, messages=ASKED, **fields):
    reply = post(server, CHAT, messages=messages, **{"max_tokens": 200} | fields)
    return check("CreateChatCompletionResponse", reply)["choices"]


def calls_of(choice):
    functions = (call["function"] for call in choice["message"].get("tool_calls", ()))
    return [(each["name"], json.loads(each["arguments"])) for each in functions]


def test_a_round_trip_with_parallel_calls_gives_the_templates_own_prompt(served):
    options = {"model": "tiny", "tools": TOOLS}
    first = served.client.chat.completions.create(messages=ASKED, **options)
    (choice,) = check("CreateChatCompletionResponse", first.to_dict())["choices"]
    message = first.choices[0].message
    assert (choice["finish_reason"], message.content, message.reasoning) == (
        "tool_calls",
        None,
        THOUGHT,
    )
    assert calls_of(choice) == [("get_weather", each) for each in CITIES]
    results = [{"role": "tool", "tool_call_id": c.id, "content": "21"} for c in message.tool_calls]
    second = served.client.chat.completions.create(messages=[*ASKED, message, *results], **options)
    assert json.loads(second.choices[0].message.content) == REPORT
    stock = served.codec.tokenizer.apply_chat_template(
        [*ASKED, choice["message"], *results], TOOLS, add_generation_prompt=True
    )
    assert second.usage.prompt_tokens == len(stock.input_ids)
    computed = first.usage.total_tokens - 1
    assert second.usage.prompt_tokens_details.cached_tokens == computed - computed % 32
    assert abs(second.usage.completion_tokens_details.reasoning_tokens - len(THOUGHT) - 3) <= 1


def test_a_stream_gives_the_same_parts(served):
    fields = {"messages": ASKED, "tools": TOOLS, "stream_options": {"include_usage": True}}
    *chunks, _ = (
        check("CreateChatCompletionStreamResponse", each)
        for each in post(served, CHAT, stream=True, **fields)
    )
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert "".join(each.get("reasoning_content", "") for each in deltas) == THOUGHT
    calls = [call for each in deltas for call in each.get("tool_calls", ())]
    for at, city in enumerate(CITIES):
        first, *later = (call for call in calls if call["index"] == at)
        pieces = [call["function"]["arguments"] for call in (first, *later)]
        assert json.loads("".join(pieces)) == city and len(later) > 5
        assert first["function"]["name"] == "get_weather" and not any("id" in c for c in later)
    assert not any(each["content"] for each in deltas)
    assert chunks[-1]["choices"][0]["finish_reason"] == "tool_calls"


def test_a_streamed_call_that_breaks_off_never_passes_for_whole(random_model):
    flat = {"name": "get_weather", "input_schema": CITY}
    bodies = {
        CHAT: {"messages": ASKED, "tools": TOOLS},
        RESPONSES: {"input": ASKED, "tools": [{"type": "function", **FUNCTION}]},
        MESSAGES: {"messages": ASKED, "tools": [flat]},
    }

    def stream(route, **more):
        return post(random_model, route, stream=True, **bodies[route], **more)

    said = '<tool_call>{"name": "get_weather", "arguments": {"city": "Par"is"}}</tool_call>'
    with scripted(random_model.codec.tokenizer, lambda prompt: said):
        for route in bodies:
            assert "call of get_weather is malformed" in json.dumps(stream(route)[-1])
        assert stream(CHAT, stop="is")[-1]["choices"][0]["finish_reason"] == "length"
        assert stream(MESSAGES, max_tokens=50)[-2]["delta"]["stop_reason"] == "max_tokens"
        last = check("ResponseStreamEvent", stream(RESPONSES, max_output_tokens=50)[-1])
        assert [item["status"] for item in last["response"]["output"]] == ["incomplete"]


def test_calls_can_be_forbidden_or_limited_and_reasoning_switched_off(served):
    (choice,) = choices(served, tools=TOOLS, tool_choice="none", reasoning_effort="none")
    assert choice["message"] == {"role": "assistant", "content": "Who knows?", "refusal": None}
    (choice,) = choices(served, tools=TOOLS, parallel_tool_calls=False)
    assert calls_of(choice) == [("get_weather", CITIES[0])]


def test_a_parsed_answer_follows_the_reasoning(served):
    asked = [{"role": "user", "content": "Paris has 21"}]
    reply = served.client.chat.completions.parse(
        model="tiny", messages=asked, response_format=Report
    )
    message = reply.choices[0].message
    assert (message.parsed, message.reasoning) == (Report(**REPORT), THOUGHT)
    reply = served.client.responses.parse(model="tiny", input=asked, text_format=Report)
    assert reply.output_parsed == Report(**REPORT)


def test_a_random_model_is_held_to_schemas_beside_a_free_request(random_model):
    schema, quick = Pick.model_json_schema(), {"chat_template_kwargs": QUICK, "n": 6, "seed": 0}
    tools = [CLOCK, {"type": "function", "function": {"name": "pick", "parameters": schema}}]
    named = {"type": "function", "function": {"name": "pick"}}
    cases = [
        {"temperature": 0, "n": 1, "ignore_eos": True, "max_tokens": 40},
        shaped(schema) | {"temperature": 0},
        shaped(schema)
        | {"temperature": 100, "top_p": 0.9, "frequency_penalty": 1, "logprobs": True},
        {"tools": tools, "tool_choice": named},
        {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False},
    ]
    with ThreadPoolExecutor(len(cases)) as pool:
        free, cold, hot, picked, required = pool.map(
            lambda case: choices(random_model, **quick | case), cases
        )
    assert free == choices(random_model, **quick | cases[0])
    for choice in *cold, *hot:
        assert choice["finish_reason"] == "stop"
        jsonschema.validate(json.loads(choice["message"]["content"]), schema)
    assert len({choice["message"]["content"] for choice in hot}) == len(hot)
    for choice in *picked, *required:
        ((name, arguments),) = calls_of(choice)
        assert name == "pick" or choice in required
        jsonschema.validate(arguments, schema if name == "pick" else {"const": {}})
    reply = post(random_model, "/v1/completions", prompt="a", **shaped({"const": [1, "a"]}))
    assert check("CreateCompletionResponse", reply)["choices"][0]["text"] == '[1, "a"]'


def test_an_answer_that_is_cut_short_of_its_schema_does_not_pass_for_finished(served):
    asked = [{"role": "user", "content": "21"}]
    options = {"response_format": {"type": "json_object"}, "reasoning_effort": "none"}
    comma = served.codec.tokenizer(",").input_ids
    for cut in {"stop": ","}, {"stop_token_ids": comma}, {"max_tokens": 16}:
        (choice,) = choices(served, asked, **options | cut)
        assert (choice["finish_reason"], choice["message"]["content"]) == (
            "length",
            '{"city": "Paris"',
        )


def test_a_grammar_that_fails_on_the_way_fails_its_request_alone(served, monkeypatch):
    from moefuse.hf.text.constraint import Guide

    stock = Guide.allowed
    monkeypatch.setattr(Guide, "allowed", lambda self, ids, at: stock(self, [0] * len(ids), at))
    response = served.http.post(CHAT, json={"messages": ASKED, **shaped({"type": "array"})})
    assert response.status_code == 400 and "too complex" in response.text
    assert choices(served)[0]["finish_reason"] == "stop"


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


def chained(count, link=lambda reference: reference):
    links = {str(at): link({"$ref": f"#/$defs/{at + 1}"}) for at in range(count)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(count): {"const": 1}}}


@pytest.mark.parametrize(
    ("schema", "problem"),
    [
        ({"uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "Unsatisfiable"),
        ({"$ref": "#/nowhere"}, "nowhere"),
        ({"type": "string", "pattern": "(?=a)"}, "regex"),
        ({"type": 3}, "type"),
        ({"minProperties": 2}, "repeating"),
        (nested(70), "deep"),
        ({"properties": dict.fromkeys(range(2000), True)}, "1024 properties"),
        (chained(2000), "references"),
        ({"minItems": 10**9}, "items"),
        ({"enum": list(map(str, range(100_000)))}, "KiB"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_schema_that_cannot_be_enforced_is_refused_at_once(random_model, schema, problem):
    parameters = (
        {"properties": {"a": schema}, "required": ["a"]} if "$ref" not in schema else schema
    )
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters, "strict": True}}
    for fields, param in (
        (shaped(schema), "response_format"),
        ({"tools": [CLOCK, tool]}, "tools[1].function.parameters"),
    ):
        start = time.perf_counter()
        response = random_model.http.post(CHAT, json={"messages": ASKED, "max_tokens": 1} | fields)
        error = check("ErrorResponse", response.json())["error"]
        assert response.status_code == 400 and time.perf_counter() - start < 10
        if error["code"] != "context_length_exceeded":  # a tool's schema is in the prompt too
            assert error["param"] == param and problem in error["message"]


def test_the_deepest_schemas_that_are_taken_do_not_overflow_the_compilers_stack(random_model):
    links = (170, lambda each: each), (127, lambda each: {"items": each})
    for schema in itertools.starmap(chained, links):
        fields = {"messages": ASKED, "max_tokens": 1} | shaped(schema)
        assert random_model.http.post(CHAT, json=fields).status_code == 200


def test_responses_make_a_round_trip_streamed_or_not(served):
    options = {"model": "tiny", "tools": [{"type": "function", **FUNCTION}], "instructions": "Go."}
    with served.client.responses.stream(input=ASKED, **options) as stream:
        output = stream.get_final_response().output
    assert [item.type for item in output] == ["reasoning", "function_call", "function_call"]
    assert [json.loads(item.arguments) for item in output[1:]] == CITIES
    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": "21"} for c in output[1:]
    ]
    reply = served.client.responses.create(input=[*ASKED, *output, *results], **options)
    assert json.loads(reply.output_text) == REPORT
    assert check("Response", reply.to_dict())["output"][0]["content"][0]["text"] == THOUGHT
    assert reply.usage.input_tokens_details.cached_tokens > reply.usage.input_tokens - 120
    for more, last in (options, "completed"), ({"max_output_tokens": 20}, "incomplete"):
        events = post(served, RESPONSES, input="Paris", stream=True, **more)
        numbers = [check("ResponseStreamEvent", each)["sequence_number"] for each in events]
        assert numbers == [*range(len(events))] and events[-1]["type"] == f"response.{last}"


def test_anthropics_messages_make_a_round_trip_streamed_or_not(served):
    tool = {"name": "get_weather", "description": "Tells it.", "input_schema": CITY}
    system = [{"type": "text", "text": "Go.", "cache_control": {"type": "ephemeral"}}]
    fields = {"messages": ASKED, "tools": [tool], "system": system}
    first = post(served, MESSAGES, max_tokens=200, **fields)
    thought, *calls = first["content"]
    assert (first["stop_reason"], thought["thinking"]) == ("tool_use", THOUGHT)
    assert [call["input"] for call in calls] == CITIES
    results = [
        {"type": "tool_result", "tool_use_id": each["id"], "content": "21"} for each in calls
    ]
    turns = {"role": "assistant", "content": first["content"]}, {"role": "user", "content": results}
    fields["messages"] = [*ASKED, *turns]
    start, *events, end, _ = post(served, MESSAGES, stream=True, stop_sequences=[","], **fields)
    kinds = " ".join(each["type"].removeprefix("content_block_") for each in events)
    assert re.fullmatch("start( delta)+ stop start( delta)+ stop", kinds)
    assert "".join(each.get("delta", {}).get("text", "") for each in events) == '{"city": "Paris"'
    assert end["delta"] == {"stop_reason": "stop_sequence", "stop_sequence": ","}
    usage, counted = start["message"]["usage"], post(served, f"{MESSAGES}/count_tokens", **fields)
    assert 120 > usage["input_tokens"] == counted["input_tokens"] - usage["cache_read_input_tokens"]


def test_tokenize_gives_what_transformers_does_beyond_the_context_too(random_model):
    tokenizer, text = random_model.codec.tokenizer, "<think>é" * 2000
    reply = post(random_model, "/tokenize", prompt=text, return_token_strs=True)
    assert reply["tokens"] == tokenizer(text).input_ids and reply["token_strs"][0] == "<think>"
    assert (reply["count"], reply["max_model_len"]) == (6000, 4096)
    stock = tokenizer.apply_chat_template(ASKED, TOOLS, add_generation_prompt=True).input_ids
    assert post(random_model, "/tokenize", messages=ASKED, tools=TOOLS)["tokens"] == stock


def called(arguments="{}", name="f"):
    call = {"id": "1", "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"messages": [*ASKED, {"role": "assistant", "tool_calls": [call]}]}


def blocks(role, **block):
    return {"messages": [*ASKED, {"role": role, "content": [block]}]}


@pytest.mark.parametrize(
    ("route", "fields", "path"),
    [
        (CHAT, called("{"), "messages[1].tool_calls[0].function.arguments"),
        (CHAT, called("[" * 9999), "messages[1].tool_calls[0].function.arguments"),
        (CHAT, called(name='f"'), "messages[1].tool_calls[0].function.name"),
        (CHAT, {"messages": [*ASKED, {"role": "tool", "content": ""}]}, "messages[1].tool_call_id"),
        (CHAT, {"messages": [ASKED[0] | {"audio": {}}]}, "messages[0].audio"),
        (CHAT, blocks("user", type="image_url"), "messages[1].content[0].type"),
        (CHAT, {"tools": TOOLS * 2}, "tools[1].function.name"),
        (CHAT, {"tools": TOOLS, "tool_choice": CLOCK}, "tool_choice"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, shaped({}) | {"ignore_eos": True}, "ignore_eos"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools[0].type"),
        (RESPONSES, {"input": [*ASKED, {"type": "function_call_output"}]}, "input[1]"),
        (RESPONSES, {"input": [{"type": "reasoning"}, {"type": "function_call"}]}, "input[1]"),
        (RESPONSES, {"input": []}, "input"),
        (
            RESPONSES,
            {"text": {"format": {"type": "json_schema", "schema": {"not": {}}}}},
            "text.format",
        ),
        (MESSAGES, blocks("user", type="tool_result", tool_use_id="1"), "messages[1].content[0]"),
        (MESSAGES, blocks("user", type="tool_use"), "messages[1].content[0]"),
        (MESSAGES, {"stop_sequences": ["a"] * 65}, "stop_sequences"),
        ("/tokenize", {"messages": [{"role": "other"}]}, "messages[0].role"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_names_the_field_as_the_request_has_it(random_model, route, fields, path):
    given = {"input" if route == RESPONSES else "messages": ASKED}
    response = random_model.http.post(route, json=given | fields)
    body = response.json()
    assert response.status_code == 400 and re.match(
        rf"{re.escape(path)}[: ]", body["error"]["message"]
    )
    assert body["type"] == "error" if route == MESSAGES else body["error"]["param"] == path


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from places(each, (*path, key))


def replaced(value, path, new):
    if not path:
        return new
    copy = value.copy()
    copy[path[0]] = replaced(value[path[0]], path[1:], new)
    return copy


def test_no_value_anywhere_gets_a_500(random_model):
    use = {"type": "tool_use", "id": "1", "name": "f", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": "a"}
    turns = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    call = {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"}
    items = [call, {"type": "function_call_output", "call_id": "1", "output": "a"}]
    bodies = {
        CHAT: called() | {"tools": TOOLS, "tool_choice": "required"},
        RESPONSES: {"input": items, "text": {"format": {"type": "json_schema", "schema": {}}}},
        MESSAGES: {"messages": turns, "tool_choice": {"type": "none"}},
        "/tokenize": {"prompt": "a", "tools": []},
    }
    for route, body in bodies.items():
        limit = {RESPONSES: {"max_output_tokens": 1}, "/tokenize": {}}.get(route, {"max_tokens": 1})
        for path in list(places(body))[1:]:
            for odd in None, 10**30, "", [], {"$ref": []}:
                response = random_model.http.post(route, json=replaced(body, path, odd) | limit)
                assert response.status_code in (200, 400), (route, path, odd)


def test_each_request_is_logged_without_its_text(served):
    served.http.get("/health")
    wait_until(lambda: "/health" in served.log[-1])
    served.log.clear()
    post(served, f"{RESPONSES}?secret", input="secret", max_output_tokens=3)
    served.http.post(CHAT, json={"secret": 1}, headers={"Authorization": "secret"})
    wait_until(lambda: len(served.log) == 2)
    assert [re.sub(r"\d+\.\d+ s", "T", line) for line in served.log] == [
        "127.0.0.1 POST /v1/responses 200 T; 25 tokens in (0 cached), 3 out; length",
        "127.0.0.1 POST /v1/chat/completions 401 T",
    ]
