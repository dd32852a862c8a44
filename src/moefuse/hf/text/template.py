"""Finds a checkpoint's chat template, and tries it before anybody depends on it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from moefuse.checkpoints import CheckpointError
from moefuse.checkpoints.errors import one_line
from moefuse.checkpoints.sources.folder import read_json, read_text

Message = dict[str, Any]

_NAMED = "additional_chat_templates"
_JINJA_FILES = (f"{_NAMED}/default.jinja", "chat_template.jinja")
_JSON_FILES = ("tokenizer_config.json", "processor_config.json", "chat_template.json")
_PROBE = "73105"  # digits, which a change of case or an escape leaves as they are


@dataclass(frozen=True)
class Template:
    tokenizer: Any
    source: str
    takes_parts: bool = False  # a processor's may read content only as a list of parts

    def render(self, messages: list[Message], **options: Any) -> str:
        if self.takes_parts:
            messages = [
                each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages
            ]
        return self.tokenizer.apply_chat_template(
            messages, chat_template=self.source, tokenize=False, **options
        )

    def render_probe(self, *roles: str) -> str:
        messages = [{"role": role, "content": _PROBE if role == "user" else "-"} for role in roles]
        return self.render(messages, add_generation_prompt=True)


def find_template(folders: Iterable[Path], tokenizer: Any) -> Template | None:
    """In the first folder that has any: the tokenizer's, or else a processor's."""
    return next(filter(None, (_template_in(folder, tokenizer) for folder in folders)), None)


def _template_in(folder: Path, tokenizer: Any) -> Template | None:
    named: tuple[Path, list[str]] | None = None
    for path, found in _candidates(folder):
        if isinstance(found, dict) and "default" not in found:
            named = named or ((path, sorted(found)) if found else None)
        elif found is not None:
            return _tried(path, tokenizer, found["default"] if isinstance(found, dict) else found)
    if named:
        raise CheckpointError(
            f"{named[0]} has the chat templates {named[1]}, but no default; "
            "save the one to use as chat_template.jinja"
        )
    return None


def _candidates(folder: Path) -> Iterator[tuple[Path, object]]:
    for path in filter(Path.is_file, (folder / name for name in _JINJA_FILES)):
        yield path, read_text(path)
    yield folder / _NAMED, dict.fromkeys(path.stem for path in (folder / _NAMED).glob("*.jinja"))
    for name in _JSON_FILES:
        if (path := folder / name).is_file():
            found = read_json(path).get("chat_template")
            if isinstance(found, list) and all(isinstance(each, dict) for each in found):
                found = {str(each.get("name")): each.get("template") for each in found}
            yield path, found


def _tried(path: Path, tokenizer: Any, source: object) -> Template:
    def refusal(problem: str) -> CheckpointError:
        return CheckpointError(
            f"the chat template in {path} {problem}; copy it again from the original model"
        )

    if not isinstance(source, str):
        raise refusal("is not text")
    source = source.removeprefix("\ufeff")  # a mark may have been pasted into the JSON
    if not source.strip():
        raise refusal("is empty")
    problems = []
    for template in Template(tokenizer, source), Template(tokenizer, source, takes_parts=True):
        for roles in ["user"], ["system", "user"]:
            try:
                if _PROBE in template.render_probe(*roles):
                    return template
                problems.append("leaves out the user's text")
            except TemplateSyntaxError as error:
                raise refusal(f"does not parse: line {error.lineno}: {one_line(error)}") from error
            except Exception as error:  # a template is a program, and may raise anything
                problems.append(f"fails: {one_line(error)}")
    raise refusal(problems[0])
