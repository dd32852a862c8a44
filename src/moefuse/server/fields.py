"""Reads a request's JSON. A field is applied, or cannot change the answer, or is refused."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from moefuse.server import settings
from moefuse.server.errors import ApiError

Json = dict[str, Any]
_Item = TypeVar("_Item")
Listed = Annotated[list[_Item], Field(fail_fast=True)]

# pydantic puts the branches of a union among the steps to a fault.
_FIELD = re.compile(r"(?!(str|int|bool|float)$)[a-z_]+")


def check_containers(data: bytes) -> None:
    """Counted first: the parser holds the GIL, and would take seconds to make a million."""

    def are_too_many(text: bytes) -> bool:
        return text.count(b"[") + text.count(b"{") > settings.MOST_CONTAINERS

    if are_too_many(data):
        between_strings = data.replace(rb"\\", b"").replace(rb"\"", b"").split(b'"')[::2]
        if are_too_many(b"".join(between_strings)):
            raise ApiError(f"the body has more than {settings.MOST_CONTAINERS} arrays and objects")


def invalid(path: str, problem: object) -> ApiError:
    return ApiError(f"{path}: {problem}", path)


class Fields(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)
    # Unsupported fields that any value may have, and those that have a value which asks nothing.
    ignored: ClassVar[frozenset[str]] = frozenset()
    idle: ClassVar[dict[str, tuple[object, ...]]] = {}

    @classmethod
    def parse(cls, data: bytes) -> Self:
        check_containers(data)
        try:
            body = cls.model_validate_json(data)
        except ValidationError as error:
            # Of a union's branches, the one that got furthest says most.
            problems = error.errors(include_url=False, include_input=False)
            alike = (each for each in problems if each["loc"][:1] == problems[0]["loc"][:1])
            problem = max(alike, key=lambda each: len(each["loc"]))
            path = _path(problem["loc"])
            raise ApiError(f"{path or 'the body'}: {problem['msg']}", path or None) from None
        body._refuse_unsupported("")
        return body

    def _refuse_unsupported(self, path: str) -> None:
        for name, value in (self.model_extra or {}).items():
            if name not in self.ignored and value not in (None, *self.idle.get(name, ())):
                raise ApiError(
                    f"{path}{name} is not supported", path + name, code="unsupported_parameter"
                )
        for name, value in vars(self).items():
            if isinstance(value, Fields):
                value._refuse_unsupported(f"{path}{name}.")
            elif isinstance(value, list) and value and isinstance(value[0], Fields):
                for at, each in enumerate(value):
                    each._refuse_unsupported(f"{path}{name}[{at}].")


def _path(steps: Sequence[int | str]) -> str:
    named = (each for each in steps if isinstance(each, int) or _FIELD.fullmatch(each))
    return "".join(f"[{each}]" if isinstance(each, int) else f".{each}" for each in named)[1:]
