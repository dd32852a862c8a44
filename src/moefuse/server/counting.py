"""The routes that tokenize a prompt and do not answer it."""

from pydantic_core import to_json
from starlette.types import Scope, Send

from moefuse.server import prompts, settings
from moefuse.server.errors import ApiError
from moefuse.server.exchange import Exchange, send_json
from moefuse.server.fields import Json, Listed
from moefuse.server.schemas import Body, ChatBody, CompletionBody, Effort
from moefuse.server.translation import Translated, Translation


class TokenizeBody(Translated):
    """As vLLM's."""

    prompt: str | None = None
    messages: Listed[Json] | None = None
    tools: Listed[Json] | None = None
    reasoning_effort: Effort | None = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    return_token_strs: bool | None = None

    def translated(self, chat: Translation) -> Body:
        if (self.prompt is None) == (self.messages is None):
            raise ApiError("give either a prompt or messages", "prompt")
        kind = ChatBody if self.prompt is None else CompletionBody
        return kind.parse(to_json(self.model_dump(include=set(kind.model_fields))))


class Counting(Exchange):
    async def respond(self, body: Body, scope: Scope, send: Send) -> None:
        ids = await self.service.prepare(self.size, self._encode, body)
        await send_json(lambda: self.result(ids), send)

    def result(self, ids: list[int]) -> Json:
        return {"input_tokens": len(ids)}

    def _encode(self, body: Body) -> list[int]:
        """Beyond the context too, so that a client can tell how much to leave out."""
        codec, limit = self.service.codec, settings.MOST_COUNTED
        if isinstance(body, CompletionBody):
            (prompt,) = prompts.of_completion(body, codec.tokenizer, limit)
        else:
            assert isinstance(body, ChatBody)
            prompt = prompts.of_chat(body, codec.chat, limit)
        if len(prompt.ids) > limit:
            raise ApiError(f"the prompt has more than {limit} tokens, which is all that is counted")
        return prompt.ids


class Tokenizing(Counting):
    def result(self, ids: list[int]) -> Json:
        assert isinstance(self.given, TokenizeBody)
        spell = self.service.codec.tokenizer.convert_ids_to_tokens
        return {
            "count": len(ids),
            "max_model_len": self.service.broker.engine.sizes.max_model_len,
            "tokens": ids,
            "token_strs": spell(ids) if self.given.return_token_strs else None,
        }
