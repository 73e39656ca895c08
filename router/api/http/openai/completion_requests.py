"""The body of OpenAI's text completions, and its conversion to `RawRequest`."""

from typing import Annotated, Any

from pydantic import BeforeValidator

from router.api.http.fields import Fields, Many, TopLogprobs
from router.api.http.openai.requests import GenerationFields
from router.errors import FieldError
from router.processing.options import NO_LIMIT, TokenId, Whole
from router.processing.request import RawRequest

MAX_PROMPTS = 128
_MAX_CHOICES = 1024
_MAX_WHOLE_LOGPROBS = 4_000_000  # about 100 MB of JSON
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
    prompt_logprobs: TopLogprobs | None = None
    """vLLM's field."""

    @property
    def prompt_alternatives(self) -> int | None:
        """How many alternatives each prompt token needs, or None if it needs no log probability."""
        asked = (self.logprobs if self.echo else None, self.prompt_logprobs)
        return max((count for count in asked if count is not None), default=None)

    @property
    def prompt_only(self) -> bool:
        """Whether the request is for no new tokens. Prefill still samples one, which the answer leaves out."""
        about_prompt = self.echo or self.prompt_logprobs is not None
        no_tokens = (
            self.max_tokens == 0 and self.max_tokens is not False and self.max_completion_tokens in (None, NO_LIMIT)
        )
        return about_prompt and no_tokens and not self.min_tokens

    def check_answer_size(self, prompt_tokens: int) -> None:
        """Refuses an answer whose prompt log probabilities are too many to put together in memory."""
        choices, alternatives = self.n or 1, self.prompt_alternatives or 0
        if self.stream or choices not in range(1, 129) or alternatives > 20:  # the validator names a bad option
            return
        if (count := prompt_tokens * int(choices) * (1 + alternatives)) > _MAX_WHOLE_LOGPROBS:
            message = f"the answer would have {count} prompt log probabilities, and the limit is {_MAX_WHOLE_LOGPROBS}"
            raise FieldError("prompt", f"{message}; stream it, or ask for fewer prompts, choices or alternatives")

    def raw_requests(self, size_bytes: int) -> list[RawRequest]:
        if len(self.prompt) > MAX_PROMPTS:
            raise FieldError("prompt", f"prompt has more than the limit of {MAX_PROMPTS} prompts")
        if len(self.prompt) > 1 and isinstance(self.n, int | float) and len(self.prompt) * self.n > _MAX_CHOICES:
            raise FieldError("n", f"n times the number of prompts is more than the limit of {_MAX_CHOICES} choices")
        if self.stream and self.prompt_logprobs is not None:
            raise FieldError("prompt_logprobs", "prompt_logprobs cannot be streamed; use echo with logprobs")
        options = self.options(self.logprobs) | {"prompt_logprobs": self.prompt_alternatives}
        if self.prompt_only:
            options["max_tokens"] = 1
        by_default = "max_tokens" not in options
        least = self.min_tokens if isinstance(self.min_tokens, int | float) and 0 < self.min_tokens < NO_LIMIT else 0
        options = {"max_tokens": max(_COMPLETION_TOKENS, int(least))} | options
        return [
            RawRequest(
                options,
                self.model,
                text=each.text,
                token_ids=each.token_ids,
                trim_max_tokens=by_default,
                size_bytes=size_bytes,
                keep_seconds=self._keep_seconds,
                priority=self.asked_priority(),
            )
            for each in self.prompt
        ]
