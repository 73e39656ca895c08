"""A request's sampling options, and the defaults that the model's generation_config.json gives them."""

import logging
import secrets
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, Strict, ValidationError
from pydantic_core import PydanticCustomError

from kvbaton_core.errors import SetupError, describe
from router.errors import FieldError
from router.processing.json_input import JsonObject

logger = logging.getLogger(__name__)
NO_LIMIT = 2**63 - 1
"""The `max_tokens` that stands for the rest of the context, whatever the model's default is."""
_MAX_BIASES = 1024
_BANNED = -100.0

# The keys of generation_config.json.
_SAME_NAME = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_OPTION_NAMES = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
}
_BIAS_KEYS = ("sequence_bias", "suppress_tokens", "bad_words_ids")
_NOT_SAMPLING = (
    *("bos_token_id", "eos_token_id", "pad_token_id", "transformers_version", "chat_format", "use_cache"),
    *("cache_implementation", "cache_config", "compile_config", "return_dict_in_generate", "trust_remote_code"),
)
_OFF_AT_ONE = (
    *("typical_p", "num_beams", "num_beam_groups", "num_return_sequences", "length_penalty", "guidance_scale"),
    "encoder_repetition_penalty",
)

# JSON has one kind of number, so some clients write 40 as 40.0.
Whole = Annotated[
    int, BeforeValidator(lambda given: int(given) if isinstance(given, float) and given.is_integer() else given)
]
TokenId = Annotated[int, Field(ge=0, lt=2**32)]
StopStrings = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=1024)]], Field(max_length=64, fail_fast=True)
]


def _few_enough(biases: Any) -> Any:
    """Refuses too many biases up front. pydantic would go through them all before it looked at the length."""
    if isinstance(biases, dict) and len(biases) > _MAX_BIASES:
        raise PydanticCustomError("too_long", f"should have at most {_MAX_BIASES} items")
    return biases


_Biases = dict[Annotated[TokenId, Strict(False)], Annotated[float, Field(ge=-100, le=100)]]  # JSON's keys are strings
# Some clients' seeds are unsigned. Each becomes the signed one with the same 64 bits.
_Seed = Annotated[Whole, Field(ge=-(2**63), lt=2**64), AfterValidator(lambda seed: (seed + 2**63) % 2**64 - 2**63)]


class SamplingOptions(BaseModel):
    """A client's sampling options. inference.proto says what each means. The limits hold for every engine."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, strict=True)

    max_tokens: Whole | None = Field(None, ge=1, lt=2**63)
    temperature: float = Field(1.0, ge=0, le=2)
    top_k: Whole = Field(0, ge=-1, lt=2**31)
    top_p: float = Field(1.0, ge=0, le=1)
    min_p: float = Field(0.0, ge=0, le=1)
    seed: _Seed = Field(default_factory=lambda: secrets.randbits(63))
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    logit_bias: Annotated[_Biases, BeforeValidator(_few_enough)] = {}
    stop: StopStrings = []
    stop_token_ids: list[Annotated[Whole, Field(ge=0, lt=2**32)]] = Field([], max_length=64, fail_fast=True)
    min_tokens: Whole = Field(0, ge=0, lt=2**31)
    ignore_eos: bool = False
    logprobs: Whole | None = Field(None, ge=0, le=20)
    prompt_logprobs: Whole | None = Field(None, ge=0, le=20)
    n: Whole = Field(1, ge=1, le=128)
    json_schema: JsonObject | None = None


class ModelDefaults:
    """What generation_config.json asks for. Keys that would change answers and are not applied are logged once."""

    def __init__(self, config: dict[str, Any], vocab_size: int, takes_biases: bool = True) -> None:
        """`takes_biases` is false if the workers refuse `logit_bias`."""
        self._options = {name: config[name] for name in _SAME_NAME if config.get(name) is not None}
        try:
            SamplingOptions(**self._options)
        except ValidationError as error:
            raise SetupError(f"in the model's generation_config.json, {describe(error)}") from None
        if config.get("do_sample") is False:
            self._options["temperature"] = 0.0
        asked = {key: value for key, value in config.items() if _asks_for_something(key, value)}
        self._biases: dict[int, float] = {}
        for key in _BIAS_KEYS if takes_biases else ():
            if key in asked and self._add_biases(key, asked[key], vocab_size):
                del asked[key]
        for key, name in _OPTION_NAMES.items():
            value = [asked[key]] if key == "stop_strings" and isinstance(asked.get(key), str) else asked.get(key)
            if value and (checked := _checked(name, value)):
                self._options[name] = checked
                del asked[key]
        self.stop: list[str] = self._options.pop("stop", [])
        """Like the end-of-text tokens, these end an answer beside the request's own."""
        self.min_tokens: int = self._options.pop("min_tokens", 0)
        if asked:
            logger.warning(
                "these keys of generation_config.json are not applied, or only in part: %s", ", ".join(asked)
            )

    def under(self, given: dict[str, Any]) -> SamplingOptions:
        """Returns a request's options, with these defaults for those that it leaves unset."""
        try:
            options = SamplingOptions(
                **self._options | {name: each for name, each in given.items() if each is not None}
            )
        except ValidationError as error:
            raise FieldError.first_in(error) from None
        if options.max_tokens and given.get("max_tokens") is None:
            options.max_tokens = max(options.max_tokens, options.min_tokens)
        options.logit_bias = self._biases | options.logit_bias
        if len(options.logit_bias) > _MAX_BIASES:
            room = _MAX_BIASES - len(self._biases)
            raise FieldError("logit_bias", f"logit_bias should have at most {room} items, beside the model's own")
        return options

    def _add_biases(self, key: str, entries: Any, vocab_size: int) -> bool:
        """Takes the entries that are about one token. Returns whether all of them were."""
        taken = 0
        for entry in entries if isinstance(entries, list) else []:
            match key, entry:
                case ("suppress_tokens", int(token)) | ("bad_words_ids", [int(token)]):
                    bias = _BANNED
                case "sequence_bias", [[int(token)], int() | float() as given]:
                    bias = max(_BANNED, min(given, -_BANNED))
                case _:
                    continue
            if 0 <= token < vocab_size and len(self._biases) < _MAX_BIASES // 2:  # the rest is for requests
                self._biases[token] = bias
                taken += 1
        return taken > 0 and taken == len(entries)


def _asks_for_something(key: str, value: Any) -> bool:
    known = key in _SAME_NAME or key in _NOT_SAMPLING or key == "do_sample" or key.startswith(("_", "output_"))
    return bool(value) and not known and not (key in _OFF_AT_ONE and value == 1)


def _checked(name: str, value: Any) -> Any:
    """Returns the value as that option takes it, or None if it is not valid."""
    try:
        return getattr(SamplingOptions(**{name: value}), name)
    except ValidationError:
        return None
