"""Text on its way into a model and out of it, as `generate` and `serve` share it."""

from moefuse.hf.text.answer import AnswerText, Detokenizer
from moefuse.hf.text.chat import Chat
from moefuse.hf.text.codec import Codec
from moefuse.hf.text.defaults import Defaults
from moefuse.hf.text.encoding import TextError, encode

__all__ = ["AnswerText", "Chat", "Codec", "Defaults", "Detokenizer", "TextError", "encode"]
