"""The clients that agents are built with. Each makes a round trip with a tool, and parses JSON.

    python tests/clients/agent_clients.py URL [KEY]

It needs the packages that `.ci/clients` installs, and a model that can call tools.
"""

import sys

import agents
import anthropic
import openai
import pydantic
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI

QUESTION = "What is the weather in Paris?"
ASKED = [{"role": "user", "content": QUESTION}]
FACT = [{"role": "user", "content": "It is 21 degrees Celsius in Paris. Report that in JSON."}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the current weather in a city."}
cities = []


class Report(pydantic.BaseModel):
    city: str
    celsius: int


class City(pydantic.BaseModel):
    city: str


REPORT = Report(city="Paris", celsius=21)


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    cities.append(city)
    return f"It is 21 degrees Celsius in {city}."


def check_round_trip(client, answer):
    print(f"{client}: {cities} {answer!r}", flush=True)
    assert set(cities) == {"Paris"} and "21" in str(answer)  # a small model may ask again
    cities.clear()


def use_chat_completions(client, options):
    tools = [openai.pydantic_function_tool(City, **WEATHER)]
    with client.chat.completions.stream(messages=ASKED, tools=tools, **options) as stream:
        message = stream.get_final_completion().choices[0].message
    (call,) = message.tool_calls
    result = get_weather(call.function.parsed_arguments.city)
    messages = [*ASKED, message, {"role": "tool", "tool_call_id": call.id, "content": result}]
    reply = client.chat.completions.create(messages=messages, tools=tools, **options)
    check_round_trip("openai, chat", reply.choices[0].message.content)
    reply = client.chat.completions.parse(messages=FACT, response_format=Report, **options)
    assert reply.choices[0].message.parsed == REPORT


def use_responses(client, options):
    tools = [{"type": "function", "parameters": CITY, **WEATHER}]
    output = client.responses.create(input=QUESTION, tools=tools, **options).output
    call = output[-1]
    result = get_weather(City.model_validate_json(call.arguments).city)
    item = {"type": "function_call_output", "call_id": call.call_id, "output": result}
    reply = client.responses.create(input=[*ASKED, *output, item], tools=tools, **options)
    check_round_trip("openai, responses", reply.output_text)
    assert client.responses.parse(input=FACT, text_format=Report, **options).output_parsed == REPORT


def use_anthropic(client, model):
    tools = [WEATHER | {"input_schema": CITY}]
    options = {"model": model, "max_tokens": 200, "extra_body": {"temperature": 0}}
    with client.messages.stream(messages=ASKED, tools=tools, **options) as stream:
        first = stream.get_final_message()
    usage, call = first.usage, first.content[-1]
    counted = client.messages.count_tokens(model=model, messages=ASKED, tools=tools)
    assert counted.input_tokens == usage.input_tokens + usage.cache_read_input_tokens
    result = {"type": "tool_result", "tool_use_id": call.id, "content": get_weather(**call.input)}
    turns = {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}
    reply = client.messages.create(messages=[*ASKED, *turns], tools=tools, **options)
    check_round_trip("anthropic", reply.content[-1].text)
    reply = client.messages.parse(messages=FACT, output_format=Report, **options)
    assert reply.parsed_output == REPORT


def use_langchain(model):
    weather = tool(get_weather)
    bound = model.bind_tools([weather])
    first = bound.invoke(QUESTION)
    results = [weather.invoke(call) for call in first.tool_calls]
    check_round_trip("LangChain", bound.invoke([*ASKED, first, *results]).text)
    assert model.with_structured_output(Report).invoke(FACT) == REPORT


def use_agents_sdk(client, name):
    agents.set_tracing_disabled(True)  # which would call OpenAI
    for kind, output in (
        (agents.OpenAIResponsesModel, Report),
        (agents.OpenAIChatCompletionsModel, str),
    ):
        agent = agents.Agent(
            name="Forecaster",
            model=kind(name, client()),
            tools=[agents.function_tool(get_weather)],
            model_settings=agents.ModelSettings(temperature=0, tool_choice="required"),
            output_type=output,
        )
        result = agents.Runner.run_sync(agent, QUESTION)
        check_round_trip(f"Agents SDK, {kind.__name__}", result.final_output_as(output, True))


def main(url, key="none"):
    access = {"base_url": f"{url}/v1", "api_key": key, "max_retries": 0}
    client = openai.OpenAI(**access)
    name = client.models.list().data[0].id
    options = {"model": name, "temperature": 0}
    use_chat_completions(client, options)
    use_responses(client, options)
    use_anthropic(anthropic.Anthropic(**access | {"base_url": url}), name)
    use_langchain(ChatOpenAI(**access, **options))
    use_agents_sdk(lambda: openai.AsyncOpenAI(**access), name)


if __name__ == "__main__":
    main(*sys.argv[1:])
