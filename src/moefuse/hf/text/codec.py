"""All that a checkpoint says about its prompts and answers."""

from collections.abc import Sequence

from moefuse.checkpoints import Checkpoint
from moefuse.hf.text import markers
from moefuse.hf.text.answer import AnswerText
from moefuse.hf.text.chat import Chat
from moefuse.hf.text.defaults import read_defaults
from moefuse.hf.text.encoding import encode
from moefuse.hf.text.template import find_template
from moefuse.hf.tokenizer import load_tokenizer


class Codec:
    """Needs no weights, so a checkpoint whose text cannot work is refused before they load.

    Several threads may use one.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        tokenizer = self.tokenizer = load_tokenizer(checkpoint)
        tokenizer("")  # the first call resets saved padding, which threads must not do together
        template = find_template(checkpoint.folder, tokenizer)
        self.chat = None if template is None else Chat(template)
        self.defaults = read_defaults(checkpoint, tokenizer)
        self._hidden = markers.hidden_tokens(tokenizer)

    def encode_prompt(self, prompt: str, limit: int | None = None) -> list[int]:
        """As a user's message, if there is a chat template. `limit` is as for `encode`."""
        if self.chat is None:
            return encode(self.tokenizer, prompt, limit=limit)
        return self.chat.encode([{"role": "user", "content": prompt}], limit=limit)

    def answer(
        self,
        ends: frozenset[int],
        stops: Sequence[str],
        *,
        after: Sequence[int] = (),
        skip_special: bool = True,
    ) -> AnswerText:
        """`after` holds the tokens whose text it goes on from, perhaps with a space."""
        return AnswerText(self.tokenizer, ends, stops, self._hidden if skip_special else {}, after)
