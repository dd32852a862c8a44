"""The bodies of completion and chat requests, as OpenAI and vLLM define them."""

from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field

from moefuse.hf.text.tools import NAME
from moefuse.server import settings
from moefuse.server.fields import Fields, Json, Listed

HINTS = frozenset(
    {
        *("metadata", "store", "service_tier", "safety_identifier", "request_id"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
    }
)
Name = Annotated[str, Field(pattern=f"^{NAME}$")]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_Id = Annotated[int, Field(ge=0)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Bias = Annotated[float, Field(ge=-100, le=100)]
_Alternatives = Annotated[int, Field(ge=0, le=settings.MOST_ALTERNATIVES)]
_Stop = Annotated[str, Field(max_length=settings.LONGEST_STOP)]


def _few(tokens: object) -> object:
    """Counted first: an error for each of a million entries would hold up every client."""
    if isinstance(tokens, list | dict) and len(tokens) > settings.MOST_LISTED_TOKENS:
        raise ValueError(f"at most {settings.MOST_LISTED_TOKENS} tokens may be listed")
    return tokens


class Common(Fields):
    """What every API takes under the same name."""

    model: str | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    cache_salt: str | None = None
    user: str | int | None = None
    stream: bool | None = None


class StreamOptions(Fields):
    ignored = frozenset({"include_obfuscation"})
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonSchema(Fields):
    ignored = frozenset({"name", "description", "strict"})
    schema_: Json = Field(alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Body(Common):
    ignored = HINTS | {
        "parallel_tool_calls",
        "prediction",
        "verbosity",
        "cache_prompt",
        "keep_alive",
    }
    idle: ClassVar[dict[str, tuple[object, ...]]] = {
        "best_of": (1,),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "include_reasoning": (True,),
        "length_penalty": (1,),
        "modalities": (["text"],),
        "priority": (0,),
        "suffix": ("",),
        "tool_choice": ("none", "auto"),
        "tools": ([],),
        "use_beam_search": (False,),
    }

    max_tokens: Annotated[int, Field(ge=0)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=0)] | None = None
    min_tokens: Annotated[int, Field(ge=0)] | None = None
    n: Annotated[int, Field(ge=1, le=settings.MOST_CHOICES)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    logit_bias: Annotated[dict[str, _Bias], BeforeValidator(_few)] | None = None
    stop: Annotated[Listed[_Stop], Field(max_length=settings.MOST_STOPS)] | _Stop | None = None
    stop_token_ids: Annotated[list[_Id], BeforeValidator(_few)] | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    add_special_tokens: bool | None = None
    echo: bool | None = None
    response_format: ResponseFormat | None = None
    stream_options: StreamOptions | None = None


class CompletionBody(Body):
    prompt: str | Listed[_Id] | Listed[str] | Listed[Listed[_Id]]
    logprobs: _Alternatives | None = None


class TextPart(Fields):
    model_config = Fields.model_config | {"extra": "ignore"}
    type: Literal["text"]
    text: str


class Function(Fields):
    name: Name
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    @property
    def arguments(self) -> Json:
        return self.parameters or {
            "type": "object",
            "properties": {},
            "additionalProperties": False,
        }


class NamedTool(Fields):
    ignored = frozenset({"cache_control"})
    type: Literal["function"]
    function: Function


class Called(Fields):
    ignored = frozenset({"parsed_arguments"})
    name: Name
    arguments: str


class ToolCall(Fields):
    ignored = frozenset({"index"})
    id: str
    type: Literal["function"] = "function"
    function: Called


class Message(Fields):
    ignored = frozenset({"annotations", "cache_control", "parsed", "provider_specific_fields"})

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Listed[TextPart] | str | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Listed[ToolCall] | None = None
    tool_call_id: str | None = None


class ChatBody(Body):
    messages: Annotated[Listed[Message], Field(min_length=1)]
    tools: Annotated[Listed[NamedTool], Field(max_length=settings.MOST_TOOLS)] | None = None
    tool_choice: NamedTool | Literal["auto", "none", "required"] | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Effort | None = None
    logprobs: bool | None = None
    top_logprobs: _Alternatives | None = None
    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
