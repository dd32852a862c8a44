"""All that a checkpoint says about its prompts and answers."""

from collections.abc import Sequence

from moefuse.checkpoints import Checkpoint
from moefuse.hf.text import markers
from moefuse.hf.text.answer import AnswerText, Stops
from moefuse.hf.text.chat import Chat
from moefuse.hf.text.defaults import read_defaults
from moefuse.hf.text.encoding import TextError, encode
from moefuse.hf.text.template import find_template
from moefuse.hf.tokenizer import load_tokenizer


class Codec:
    """Needs no weights, so a checkpoint whose text cannot work is refused before they load.

    Several threads may use one.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        tokenizer = self.tokenizer = load_tokenizer(checkpoint)
        tokenizer("")  # the first call resets saved padding, which threads must not do together
        template = find_template(checkpoint.text_folders, tokenizer)
        self.chat = None if template is None else Chat(template)
        self.defaults = read_defaults(checkpoint, tokenizer)
        self.chat_ends = self.defaults.ends | (self.chat.syntax.ends if self.chat else set())
        self._hidden = markers.hidden_tokens(tokenizer)

    def encode_prompt(
        self, prompt: str, limit: int | None = None, system: str | None = None
    ) -> list[int]:
        """As a user's message, if there is a chat template. `limit` is as for `encode`."""
        if self.chat is None:
            if system is not None:
                raise TextError("the model has no chat template, so it takes no system message")
            return encode(self.tokenizer, prompt, limit=limit)
        before = [] if system is None else [{"role": "system", "content": system}]
        return self.chat.encode([*before, {"role": "user", "content": prompt}], limit=limit)

    def answer(
        self,
        stops: Stops,
        *,
        after: Sequence[int] = (),
        skip_special: bool = True,
        known: markers.Markers = markers.NO_MARKERS,
    ) -> AnswerText:
        """`after` holds the tokens whose text it goes on from, perhaps with a space.

        The `known` markers show, for a `Reader` to find.
        """
        shown = {id: text for text, id in known.ids.items()}
        hidden = self._hidden if skip_special else {}
        if not hidden.keys().isdisjoint(shown):
            hidden = {id: hidden[id] for id in hidden.keys() - (shown.keys() - stops.tokens)}
        marked = shown if known.are_marked else {}
        return AnswerText(self.tokenizer, stops, hidden, marked, after)
