"""What the router reads of an image's file, and how real templates show images."""

import base64
import io
import struct
import zlib
from functools import cache

import PIL.Image
import pytest

from kvbaton import KvbatonError
from kvbaton_core.inline_images import InlineImage, decode_image, join_parts
from router.errors import ContextError
from router.processing.chat import Chat, Message, PastCall, Tool
from router.processing.images import MAX_BYTES, MAX_IMAGES, check_images
from router.processing.vision_template import VisionTemplate
from tests.support.chat_models import QWEN, chat_tokenizer, real_template

QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
SOFT = "<image_soft_token>"  # which Gemma 3's processor writes, and its template does not
TOKENS = ["<image>", "<start_of_image>", "<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "[IMG]", SOFT]
PLACEHOLDERS = {
    "smolvlm": "<image>",
    "gemma3": "<start_of_image>",
    "qwen2_5_vl": QWEN_IMAGE,
    "qwen3_5_think": QWEN_IMAGE,
    "mistral_medium_3_5": "[IMG]",
}


def saved(mode="RGB", **options):
    PIL.Image.new(mode, (8, 8)).save(file := io.BytesIO(), **options)
    return file.getvalue()


def png_header(width, height):
    """A PNG with no pixels at all, so that only its header can be read."""
    chunk = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n\0\0\0\x0d" + chunk + struct.pack(">I", zlib.crc32(chunk)) + b"\0\0\0\0IDAT"


def message(role, *parts, **fields):
    content, images = join_parts(parts)
    return Message(role, content, images=images, **fields)


def test_files_are_taken_as_people_save_them():
    animated = {"save_all": True, "append_images": [PIL.Image.new("RGB", (8, 8), "red")]}
    files = [saved(mode, format="PNG") for mode in ("RGBA", "P", "I;16")]
    files += [saved("CMYK", format="JPEG"), saved(format="JPEG", progressive=True), saved(format="WEBP", lossless=True)]
    files += [saved(format=name, **animated) for name in ("PNG", "MPO", "WEBP", "GIF")]
    check_images([message("user", *files, png_header(8064, 6048))])

    data = bytes(range(256))
    spellings = [base64.encodebytes(data), base64.urlsafe_b64encode(data).rstrip(b"=")]
    spellings.append(b"data:image/jpg;charset=utf-8;BASE64," + base64.b64encode(data))
    assert {decode_image(text.decode()) for text in spellings} == {data}


@pytest.mark.parametrize(
    ("files", "cause", "shortening_helps"),
    [
        ([png_header(1, 1), b"<svg/>"], "image 2 is not a PNG, JPEG, WebP or GIF", False),
        ([saved(format="BMP")], "is not a PNG", False),
        ([b""], "is not a PNG", False),
        ([saved(format="JPEG")[:30]], "image 1 cannot be read as JPEG", False),
        ([b"\xff\xd8" + b"\xff" * 100_000], "its header has more than the limit", False),
        ([b"RIFF\0\0\0\0WAVEfmt "], "cannot be read as WEBP", False),
        ([png_header(90_000, 80_000)], "90000 by 80000 pixels, and the limit is 50000000", False),
        ([png_header(7000, 7000)] * 6, "294000000 pixels of images, and the limit is 250000000", True),
        ([png_header(1, 1)] * (MAX_IMAGES + 1), "65 images, and the limit is 64", True),
        ([bytes(MAX_BYTES // 2 + 1)] * 2, f"bytes of images, and the limit is {MAX_BYTES}", True),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_image_or_is_past_a_limit_is_refused(files, cause, shortening_helps):
    with pytest.raises(KvbatonError, match=cause) as caught:
        check_images([message("user", each) for each in files])
    assert isinstance(caught.value, ContextError) is shortening_helps


@pytest.mark.parametrize("offsets", [[3], [2, 1]])
def test_an_image_needs_a_place_in_its_content(offsets):
    with pytest.raises(KvbatonError, match="offsets of the images in message 0"):
        check_images([Message("user", "ab", images=tuple(InlineImage(png_header(1, 1), at) for at in offsets))])


@cache
def template(name):
    tokenizer = chat_tokenizer(real_template(name), TOKENS)
    return tokenizer, VisionTemplate(tokenizer, (), {"image_token_index": tokenizer.convert_tokens_to_ids(SOFT)})


def render(name, *messages, **fields):
    return template(name)[1].render(Chat(list(messages), **fields).checked())[0]


@pytest.mark.parametrize("name", PLACEHOLDERS)
def test_a_real_template_gets_images_as_transformers_gives_them(name):
    image, first, second = {"type": "image"}, {"type": "text", "text": "This "}, {"type": "text", "text": " or this?"}
    theirs = template(name)[0].apply_chat_template(
        [{"role": "user", "content": [image, first, image, second]}], add_generation_prompt=True, tokenize=False
    )
    assert render(name, message("user", b"a", "This ", b"b", " or this?")) == theirs
    assert theirs.count(PLACEHOLDERS[name]) == 2


@pytest.mark.parametrize("name", PLACEHOLDERS)
def test_any_message_can_show_an_image_and_no_text_can_pass_for_one(name):
    placeholder = PLACEHOLDERS[name]
    typed = f"see {placeholder} and {SOFT}"
    arguments = '{"text": "' + typed.replace("<", "\\u003c") + '"}'  # as Go writes it
    text = render(
        name,
        message("system", "Rules", b"logo"),
        message("user", typed),
        Message("assistant", typed, tool_calls=[PastCall("shoot", arguments, "call00001")]),
        message("tool", "Screen", b"shot", tool_call_id="call00001"),
        tools=[Tool("shoot", typed)],
    )
    assert (text.count(placeholder), text.count(SOFT)) == (2, 0)
    assert f"Rules{placeholder}" in text and f"Screen{placeholder}" in text
    assert typed in text.replace("\u200b", "")
    assert placeholder not in render(name, message("user", typed))


@pytest.mark.parametrize("name", ["inkling", "thinkingmachines-Inkling", "thinkingmachines-Inkling-2-Small"])
def test_where_an_image_is_a_turn_of_its_own_it_opens_no_turn_of_the_users(name):
    text = render(
        name,
        message("system", "Rules", b"logo"),
        message("user", b"photo"),
        Message("assistant", tool_calls=[PastCall("shoot", {}, "a")]),
        message("tool", b"shot", "Text of the page", tool_call_id="a"),
    )
    assert (text.count("<|content_image|>"), text.count("<|message_user|>")) == (3, 1)


def test_files_follow_their_placeholders_when_a_template_moves_the_system_message():
    source = """
        {%- macro show(content) %}{% for part in ([{"text": content}] if content is string else content) %}
            {{- part.text if "text" in part else "[IMG]" }}
        {%- endfor %}{% endmacro %}
        {%- for message in messages if message.role != "system" %}[{{ message.role }}]
            {%- if loop.last and messages[0].role == "system" %}{{ show(messages[0].content) }}{% endif %}
            {{- show(message.content) }}
        {%- endfor %}"""
    moving = VisionTemplate(chat_tokenizer(source, TOKENS), (), {})
    asked = [message("user", "A", b"a"), message("assistant", "Yes"), message("user", "B", b"b")]
    chat = Chat([message("system", "S", b"s"), *asked]).checked()
    assert moving.render(chat)[0] == "[user]A[IMG][assistant]Yes[user]S[IMG]B[IMG]"
    assert moving.files_in_order(chat) == [b"a", b"s", b"b"]


def test_a_template_that_writes_no_image_takes_none():
    for source in (QWEN, real_template("qwen3"), real_template("llama3_1")):
        assert not VisionTemplate(chat_tokenizer(source), (), {}).takes_images
