"""Text on its way into a model and out of it, as `generate`, `chat` and `serve` share it."""

from moefuse.hf.text.answer import AnswerText, Detokenizer, Stops
from moefuse.hf.text.chat import Chat
from moefuse.hf.text.codec import Codec
from moefuse.hf.text.defaults import Defaults
from moefuse.hf.text.encoding import TextError, encode
from moefuse.hf.text.parts import Part
from moefuse.hf.text.reading import MalformedCall, Reader, Reading
from moefuse.hf.text.tools import Expected, Tool

__all__ = [
    "AnswerText",
    "Chat",
    "Codec",
    "Defaults",
    "Detokenizer",
    "Expected",
    "MalformedCall",
    "Part",
    "Reader",
    "Reading",
    "Stops",
    "TextError",
    "Tool",
    "encode",
]
