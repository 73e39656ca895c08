"""Reads text files as editors save them: in UTF-8 with or without a BOM, or in UTF-16."""

from pathlib import Path

from kvbaton_core.errors import SetupError


def read_text(path: Path, what: str) -> str:
    """Returns the file's text. `what` says in an error which file it is, as the name of its setting does."""
    try:
        content = path.read_bytes()
        return content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except OSError as error:
        raise SetupError(f"cannot read {what} {path}: {error.strerror}") from None
    except UnicodeError:
        raise SetupError(f"{what} {path} is not text") from None
