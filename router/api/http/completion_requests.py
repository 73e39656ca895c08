"""The body of OpenAI's text completions, and its conversion to `RawRequest`."""

from typing import Annotated, Any

from pydantic import BeforeValidator

from router.api.http.fields import Fields, Many
from router.api.http.openai_requests import GenerationFields
from router.errors import FieldError
from router.processing.request import RawRequest, TokenId, Whole

MAX_PROMPTS = 128
_MAX_CHOICES = 1024
_COMPLETION_TOKENS = 16  # OpenAI's default


def _as_prompts(given: Any) -> Any:
    """Returns `prompt` as a list. It may be given as one prompt or several, each as text or as token ids."""
    several = isinstance(given, list) and given and isinstance(given[0], str | list)
    prompts = given[: MAX_PROMPTS + 1] if several else [given]
    return [{"text" if isinstance(prompt, str) else "token_ids": prompt} for prompt in prompts]


class _Prompt(Fields):
    text: str = ""
    token_ids: Many[TokenId] = []


class CompletionBody(GenerationFields):
    prompt: Annotated[Many[_Prompt], BeforeValidator(_as_prompts)]
    echo: bool = False
    logprobs: Whole | None = None

    def raw_requests(self, size_bytes: int) -> list[RawRequest]:
        if len(self.prompt) > MAX_PROMPTS:
            raise FieldError("prompt", f"prompt has more than the limit of {MAX_PROMPTS} prompts")
        if len(self.prompt) > 1 and isinstance(self.n, int | float) and len(self.prompt) * self.n > _MAX_CHOICES:
            raise FieldError("n", f"n times the number of prompts is more than the limit of {_MAX_CHOICES} choices")
        if self.echo and self.logprobs is not None:
            raise FieldError("echo", "echo is not supported together with logprobs: a prompt's are not computed")
        options = self.options(self.logprobs)
        by_default = "max_tokens" not in options
        options = {"max_tokens": _COMPLETION_TOKENS} | options
        return [
            RawRequest(
                options,
                self.model,
                text=each.text,
                token_ids=each.token_ids,
                trim_max_tokens=by_default,
                size_bytes=size_bytes,
            )
            for each in self.prompt
        ]
