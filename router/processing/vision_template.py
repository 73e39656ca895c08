"""Renders chats for a model that takes images: the template writes one placeholder for each, and nothing else can."""

import re
import secrets
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise, repeat, takewhile
from operator import eq
from typing import Any

from kvbaton_core.errors import KvbatonError
from router.processing.chat import Chat, Message, Tool
from router.processing.images import RefusedImageError
from router.processing.json_input import Json
from router.processing.parsers.inference import QUESTION
from router.processing.parsers.markup import Markup
from router.processing.templates import ChatTemplate
from router.processing.thinking import Variables

_MARK = secrets.token_hex(16)  # stands for an image while messages are joined and rewritten as text
_NUMBER_MARK = secrets.token_hex(16)  # on both sides of an image's number
_NO_PLACE = "the model's chat template has no place for an image in one of these messages"
_IMAGE = {"type": "image"}
_IMAGE_TOKEN_KEY = re.compile(r"(image|video|vision|boi|eoi|media).*token_(id|index)")
_TAG_OR_CHARACTER = re.compile(r"<[^<>]*>|\[[^][]*]|.", re.DOTALL)
_ZERO_WIDTH_SPACE = "\u200b"


def has_vision(config: Json) -> bool:
    """Returns whether a config.json has an image encoder. A text model may share its template with one that does."""
    return any(config.get(key) for key in ("vision_config", "visual", "vision_encoder", "vision_tower"))


class VisionTemplate(ChatTemplate):
    """The chat template of a model that has an image encoder. How it writes an image is found by probing it."""

    def __init__(self, tokenizer: Any, stops: Collection[str], config: Json) -> None:
        self.takes_images = False  # until the template has been probed
        super().__init__(tokenizer, stops)
        asked = {"type": "text", "text": QUESTION}
        plain, shown = (self._probe([{"role": "user", "content": parts}]) or "" for parts in ([asked], [_IMAGE, asked]))
        self._placeholder = _inserted(plain, shown)
        """What the template writes for an image."""
        prints_the_list = re.search(f"['\"]{QUESTION}['\"]", shown)
        if prints_the_list or not (plain and self._placeholder):
            return
        added: dict[str, int] = tokenizer.get_added_vocab()
        written = [token for token in added if token.strip() and token in self._placeholder and token not in plain]
        written = written or [self._placeholder]
        expanded_ids = [value for key, value in config.items() if _IMAGE_TOKEN_KEY.fullmatch(key)]
        image_tokens = {*written, *(token for token, id_ in added.items() if id_ in expanded_ids)}
        self._image_tokens = re.compile("|".join(map(re.escape, sorted(image_tokens))))
        self._counted = max(written, key=len)
        self.takes_images = True

    def render(self, chat: Chat) -> tuple[str, Markup]:
        text, markup = super().render(_marked(chat, repeat(_MARK)))
        count = sum(len(message.images) for message in chat.messages)
        if count and (_MARK in text or self._count_in(text) != count):
            raise RefusedImageError(_NO_PLACE)
        return text, markup

    def files_in_order(self, chat: Chat) -> list[bytes]:
        """Returns a validated chat's files in the order of their placeholders, which may not be that of its messages.

        Results are put in the order of their calls, and some templates move the system message to the last turn.
        """
        files = [image.data for message in chat.messages for image in message.images]
        if sum(bool(message.images) for message in chat.messages) == 1:
            return files
        marks = (f"{_NUMBER_MARK}{number}{_NUMBER_MARK}" for number in range(len(files)))
        text, _ = super().render(_marked(chat, marks))
        order = [int(number) for number in text.split(_NUMBER_MARK)[1::2]]
        if sorted(order) != list(range(len(files))):
            raise RefusedImageError(_NO_PLACE)
        return [files[number] for number in order]

    def _apply(
        self, messages: list[Json], tools: list[Tool], prompts: bool, continues: bool, variables: Variables
    ) -> str:
        if self.takes_images:
            messages, tools, variables = self._escaped([messages, tools, variables])
        if count := sum(part["text"].count(_MARK) for message in messages for part in _text_parts(message)):
            with suppress(KvbatonError):
                text = super()._apply([*map(_in_parts, messages)], tools, prompts, continues, variables)
                if self._count_in(text) == count:
                    return text
            # Many templates take parts only from the user. A tool's image then has its placeholder among the text.
            messages = [_in_parts(message) if message["role"] == "user" else message for message in messages]
        text = super()._apply(messages, tools, prompts, continues, variables)
        return text.replace(_MARK, self._placeholder) if count else text

    def _count_in(self, text: str) -> int:
        return text.count(self._counted) // self._placeholder.count(self._counted)

    def _escaped(self, value: Any) -> Any:
        """Returns a client's value with each image token that it spells broken up, so that it is read as text."""
        match value:
            case str():
                return self._image_tokens.sub(lambda found: found[0][0] + _ZERO_WIDTH_SPACE + found[0][1:], value)
            case list():
                return [self._escaped(each) for each in value]
            case dict():
                return {self._escaped(key): self._escaped(each) for key, each in value.items()}
            case Tool():
                return replace(
                    value, description=self._escaped(value.description), parameters=self._escaped(value.parameters)
                )
        return value


def _inserted(before: str, after: str) -> str:
    """Returns the part of `after` that lies between the start and the ending that it shares with `before`.

    Where an image is a turn of its own, the tags that end it and open the user's next are left out.
    """
    old, new = _TAG_OR_CHARACTER.findall(before), _TAG_OR_CHARACTER.findall(after)
    start = sum(takewhile(bool, map(eq, old, new)))
    end = len(new) - sum(takewhile(bool, map(eq, reversed(old[start:]), reversed(new[start:]))))
    while end > start and len(new[end - 1]) > 1 and new[end - 1] in old:
        end -= 1
    return "".join(new[start:end]).strip()


def _marked(chat: Chat, marks: Iterator[str]) -> Chat:
    """Returns the chat with the next of the marks in its text at each image."""

    def mark(message: Message) -> Message:
        bounds = pairwise([0, *(image.offset for image in message.images), len(message.content)])
        first, *others = (message.content[start:end] for start, end in bounds)
        return replace(message, content=first + "".join(next(marks) + text for text in others))

    return replace(chat, messages=[mark(message) if message.images else message for message in chat.messages])


def _parts(message: Json) -> list[Json]:
    content = message["content"]
    return content if isinstance(content, list) else [{"type": "text", "text": content or ""}]


def _text_parts(message: Json) -> list[Json]:
    return [part for part in _parts(message) if "text" in part]


def _in_parts(message: Json) -> Json:
    """Returns the message with an image part in place of each mark."""
    if not any(_MARK in part["text"] for part in _text_parts(message)):
        return message
    parts = [part for part in _parts(message) if "text" not in part]
    for part in _text_parts(message):
        pieces = filter(None, re.split(f"({_MARK})", part["text"]))
        parts += [_IMAGE if piece == _MARK else {"type": "text", "text": piece} for piece in pieces]
    return message | {"content": parts}
