"""Serves the tokenize and detokenize calls, exactly as a request's prompt is made."""

from kvbaton_core.errors import invalid
from router.errors import ContextError
from router.processing.offload import off_loop
from router.processing.request import RawRequest, RequestValidator, chat_prompt
from router.processing.tokenizer import CHARACTERS_PER_TOKEN

_LEAST_LIMIT = 1 << 18  # clients count a text's tokens to find out how much of it they must cut


async def tokenize(
    validator: RequestValidator, raw: RawRequest, add_special_tokens: bool | None, context_len: int, tenant: str
) -> list[int]:
    tokenizer, limit = validator.tokenizer, max(context_len, _LEAST_LIMIT)
    if raw.chat is not None and add_special_tokens:
        raise invalid("add_special_tokens is not supported with messages: the chat template writes them")
    if raw.chat and raw.chat.has_images:
        return (await validator.image_prompt(raw, limit, tenant)).tokens

    def encode() -> list[int]:
        if raw.chat is not None:
            return chat_prompt(raw.chat, tokenizer, limit).tokens
        if add_special_tokens is False:
            return tokenizer.encode(raw.text, limit, add_special_tokens=False)
        return tokenizer.encode_text(raw.text, limit)

    try:
        tokens = await off_loop(raw.size_bytes, encode)
    except ContextError:
        message = f"the text is past the limit of {limit} tokens, or of {CHARACTERS_PER_TOKEN} characters for each"
        raise ContextError(message) from None
    if len(tokens) > limit:
        raise _too_many(limit)
    return tokens


async def detokenize(validator: RequestValidator, raw: RawRequest, context_len: int) -> str:
    tokens, limit = raw.token_ids or [], max(context_len, _LEAST_LIMIT)
    if len(tokens) > limit:
        raise _too_many(limit)

    def decode() -> str:
        validator.check_ids("tokens", tokens)
        return validator.tokenizer.decode(tokens)

    return await off_loop(raw.size_bytes, decode)


def _too_many(limit: int) -> ContextError:
    return ContextError(f"the text has more than the limit of {limit} tokens")
