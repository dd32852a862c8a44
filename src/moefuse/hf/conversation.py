"""One person's turns with a model. The engine's shared prefixes keep the cache between them."""

import itertools
import queue
import threading
from collections.abc import Generator, Iterator
from dataclasses import dataclass

from moefuse.hf.text import Codec, Expected, Part, Reader, Stops, TextError
from moefuse.hf.text.template import Message
from moefuse.runtime.engine import Engine
from moefuse.runtime.loop import EngineLoop
from moefuse.runtime.requests import Failure, Request, Sampling, Token, Update

_ANSWER_SHARE = 4  # old turns are left out once less than a quarter of the context is free


@dataclass
class Turn:
    messages: list[Message]
    prompt: list[int]
    forgotten: int  # earlier turns
    cached: int = 0
    tokens: int = 0
    is_cut: bool = False


class Conversation:
    """The engine has a thread of its own, so that Ctrl-C never lands inside a step."""

    def __init__(
        self,
        engine: Engine,
        codec: Codec,
        sampling: Sampling,
        system: str | None,
        limit: int | None,
    ) -> None:
        assert codec.chat is not None
        self._codec, self._chat, self._sampling = codec, codec.chat, sampling
        self._context = engine.sizes.max_model_len
        self._limit = limit or self._context
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._history: list[Message] = []
        self._loop, self._ids = EngineLoop(engine), itertools.count()
        self._updates: queue.SimpleQueue[list[Update] | Exception] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="engine", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._loop.stop()
        self._thread.join()

    def clear(self) -> None:
        self._history = []

    def ask(self, question: str) -> Turn:
        wanted = min(self._limit, max(1, self._context // _ANSWER_SHARE))
        for start in range(0, len(self._history) + 1, 2):
            messages = [*self._history[start:], {"role": "user", "content": question}]
            prompt = self._chat.encode([*self._system, *messages], limit=self._context)
            if len(prompt) + wanted <= self._context:
                break
        if len(prompt) >= self._context:
            raise TextError(
                f"the message leaves no room within a context of {self._context} tokens"
            )
        return Turn(messages, prompt, start // 2)

    def answer(self, turn: Turn) -> Generator[list[Part], None, None]:
        """What each token adds. However it ends, what was said so far is remembered."""
        codec, limit = self._codec, min(self._limit, self._context - len(turn.prompt))
        reading, ends = self._chat.syntax.reading(turn.prompt, Expected()), codec.chat_ends
        text = codec.answer(Stops(ends, codec.defaults.stops), known=reading.markers)
        reader, said = Reader(reading), {"content": "", "reasoning": ""}
        least = codec.defaults.min_tokens(len(turn.prompt))
        request = Request(
            next(self._ids), turn.prompt, limit, ends, self._sampling, min_tokens=least
        )
        try:
            for token in self._tokens(request):
                turn.tokens, turn.cached = turn.tokens + 1, token.cached
                parts = reader.add(text.add(token.id, turn.tokens == limit))
                turn.is_cut = turn.tokens == limit and not text.stopped
                if text.stopped or turn.is_cut:
                    parts += reader.end(turn.is_cut)
                for part in parts:
                    said[part.kind] += part.text
                yield parts
                if text.stopped or turn.is_cut:
                    break
        finally:
            self._loop.cancel(request.id)
            answer = {"role": "assistant", "content": said["content"]}
            answer |= {"reasoning_content": said["reasoning"]} if said["reasoning"] else {}
            # Some templates refuse an empty answer.
            self._history = [*turn.messages, answer] if said["content"] else turn.messages[:-1]

    def _tokens(self, request: Request) -> Iterator[Token]:
        self._loop.submit([request])
        while True:
            if isinstance(updates := self._updates.get(), Exception):
                raise updates
            for update in updates:
                if update.request != request.id:
                    continue  # of an answer that was ended early
                if isinstance(update, Failure):
                    raise ValueError(update.message)
                yield update

    def _work(self) -> None:
        try:
            self._loop.run(self._updates.put)
        except Exception as error:
            self._updates.put(error)
