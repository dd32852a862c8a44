"""The bodies of requests. A parameter is applied, or cannot change the answer, or is refused."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from moefuse.server import settings
from moefuse.server.errors import ApiError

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


def _check_containers(data: bytes) -> None:
    """Counted first: the parser holds the GIL, and would take seconds to make a million."""

    def are_too_many(text: bytes) -> bool:
        return text.count(b"[") + text.count(b"{") > settings.MOST_CONTAINERS

    if are_too_many(data):
        between_strings = data.replace(rb"\\", b"").replace(rb"\"", b"").split(b'"')[::2]
        if are_too_many(b"".join(between_strings)):
            raise ApiError(f"the body has more than {settings.MOST_CONTAINERS} arrays and objects")


class _Fields(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)
    # Unsupported fields that any value may have, and those that have a value which asks nothing.
    ignored: ClassVar[frozenset[str]] = frozenset()
    idle: ClassVar[dict[str, tuple[object, ...]]] = {}

    def refuse_unsupported(self, path: str = "") -> None:
        for name, value in (self.model_extra or {}).items():
            if name not in self.ignored and value not in (None, *self.idle.get(name, ())):
                raise ApiError(
                    f"{path}{name} is not supported", path + name, code="unsupported_parameter"
                )


class StreamOptions(_Fields):
    ignored = frozenset({"include_obfuscation"})
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Body(_Fields):
    ignored = frozenset(
        {
            *("metadata", "store", "service_tier", "safety_identifier", "request_id"),
            *("prompt_cache_key", "prompt_cache_retention", "parallel_tool_calls"),
        }
    )
    idle: ClassVar[dict[str, tuple[object, ...]]] = {
        "best_of": (1,),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "length_penalty": (1,),
        "min_tokens": (0,),
        "modalities": (["text"],),
        "response_format": ({"type": "text"},),
        "suffix": ("",),
        "tool_choice": ("none", "auto"),
        "tools": ([],),
        "use_beam_search": (False,),
    }

    model: str | None = None
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=0)] | None = None
    n: Annotated[int, Field(ge=1, le=settings.MOST_CHOICES)] | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    logit_bias: Annotated[dict[str, _Bias], BeforeValidator(_few)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: (
        Annotated[list[_Stop], Field(max_length=settings.MOST_STOPS, fail_fast=True)] | _Stop | None
    ) = None
    stop_token_ids: Annotated[list[_Id], BeforeValidator(_few)] | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    add_special_tokens: bool | None = None
    echo: bool | None = None
    cache_salt: str | None = None
    user: str | int | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    @classmethod
    def parse(cls, data: bytes) -> Self:
        _check_containers(data)
        try:
            body = cls.model_validate_json(data)
        except ValidationError as error:
            # Of a union's branches, the one that got furthest says most.
            problems = error.errors(include_url=False, include_input=False)
            field = problems[0]["loc"][:1]
            alike = (each for each in problems if each["loc"][:1] == field)
            problem = max(alike, key=lambda each: len(each["loc"]))
            param = str(field[0]) if field else None
            raise ApiError(f"{param or 'the body'}: {problem['msg']}", param) from None
        body.refuse_unsupported()
        if body.stream_options is not None:
            body.stream_options.refuse_unsupported("stream_options.")
        return body


_Ids = Annotated[list[_Id], Field(fail_fast=True)]


class CompletionBody(Body):
    prompt: (
        str
        | _Ids
        | Annotated[list[str], Field(fail_fast=True)]
        | Annotated[list[_Ids], Field(fail_fast=True)]
    )
    logprobs: _Alternatives | None = None


class Part(BaseModel):
    type: str
    text: str | None = None


class Message(_Fields):
    ignored = frozenset({"annotations"})
    idle: ClassVar[dict[str, tuple[object, ...]]] = {"tool_calls": ([],)}

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[Part], Field(fail_fast=True)] | str | None = None
    name: str | None = None
    reasoning_content: str | None = None


class ChatBody(Body):
    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True)]
    logprobs: bool | None = None
    top_logprobs: _Alternatives | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
