"""Reads a prompt from a command's arguments, its standard input, or both."""

import codecs
import select
import sys

from kvbaton.cli.terminal import note
from kvbaton_core.errors import invalid
from kvbaton_core.rpc.network import MAX_MESSAGE_BYTES

_PIPE_WAIT_SECONDS = 1.0


def read_prompt(words: list[str]) -> str:
    """Returns the words, then any piped text. A `-` among them says to wait for the pipe, however long it takes."""
    typed = " ".join(word for word in words if word != "-")
    piped = _read_pipe() if sys.stdin and (not words or "-" in words or _pipe_is_ready()) else ""
    if text := f"{typed}\n\n{piped}".strip():
        return text
    raise invalid("the prompt is empty")


def _pipe_is_ready() -> bool:
    """Waits briefly for piped input, since a parent program may hand on a pipe that it never writes to or closes."""
    if sys.stdin.isatty():
        return False
    ready, _, _ = select.select([sys.stdin], [], [], _PIPE_WAIT_SECONDS)
    if not ready:
        note("Nothing has come on standard input, so it is left out. Add the argument - to wait for it.")
    return bool(ready)


def _read_pipe() -> str:
    """Reads standard input as editors and shells save text, with a byte order mark or Windows line ends."""
    data = sys.stdin.buffer.read(MAX_MESSAGE_BYTES + 1)
    if len(data) > MAX_MESSAGE_BYTES:
        raise invalid(f"the input is larger than the limit of {MAX_MESSAGE_BYTES >> 20} MiB")
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise invalid(f"the input is not UTF-8 or UTF-16 text (at byte {error.start}); save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n").strip()
