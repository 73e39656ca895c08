"""Reads chat templates: a checkpoint's own, from wherever it keeps them, or the one that `chat_template` names."""

import json
import re
from pathlib import Path

from kvbaton_core.checkpoint import read_json
from kvbaton_core.errors import SetupError
from kvbaton_core.text_files import read_text

ChatTemplates = str | dict[str, str]
"""Jinja text, or several by name. `transformers` takes `tool_use` for a chat with tools, and otherwise `default`."""

_JSON_FILES = ("tokenizer_config.json", "chat_template.json", "processor_config.json")  # the first with one counts
_READS_MESSAGES = re.compile(r"\{[{%].*\bmessages\b", re.DOTALL)


def find_chat_templates(folder: Path) -> ChatTemplates | None:
    """Returns a checkpoint's templates. `AutoTokenizer` would miss a processor's, and keep a BOM as text."""
    if (main := folder / "chat_template.jinja").exists():
        found = {"default": _read(main)}
    else:
        in_files = (_in_json(read_json(folder / name)) for name in _JSON_FILES if (folder / name).exists())
        found = next(filter(None, in_files), {})
    additional = sorted(folder.glob("additional_chat_templates/*.jinja"))
    return _unwrapped(found | {path.stem: _read(path) for path in additional})


def read_chat_templates(path: Path) -> ChatTemplates:
    """Returns the checked templates of a Jinja file, or of a JSON file of the kind that checkpoints have."""
    text = _read(path)
    if not text.strip():
        raise SetupError(f"chat_template {path} is empty")
    try:
        found = _in_json(json.loads(text))
    except ValueError as error:
        if path.suffix.lower() == ".json":  # read as Jinja, it would put its quotes and escapes in each prompt
            raise SetupError(f"chat_template {path} is not valid JSON: {error}") from None
        found = {"default": text}
    for template in found.values():
        _check(template, path)
    if not (templates := _unwrapped(found)):
        raise SetupError(f"chat_template {path} is JSON, and has no template under the key chat_template")
    return templates


def _read(path: Path) -> str:
    return re.sub(r"\r\n?", "\n", read_text(path, "chat_template"))


def _in_json(document: object) -> dict[str, str]:
    match given := document.get("chat_template") if isinstance(document, dict) else None:
        case list():
            named = {each.get("name"): each.get("template") for each in given if isinstance(each, dict)}
        case dict():
            named = given
        case _:
            named = {"default": given}
    return {str(name): template for name, template in named.items() if template and isinstance(template, str)}


def _unwrapped(named: dict[str, str]) -> ChatTemplates | None:
    return named if len(named) > 1 else next(iter(named.values()), None)


def _check(template: str, path: Path) -> None:
    from jinja2 import TemplateSyntaxError
    from transformers.utils.chat_template_utils import render_jinja_template  # takes seconds

    try:
        render_jinja_template([], chat_template=template)  # compiles it, with the tags and filters that routers have
    except TemplateSyntaxError as error:
        raise SetupError(f"chat_template {path} is not valid Jinja, line {error.lineno}: {error.message}") from None
    if not _READS_MESSAGES.search(template):
        raise SetupError(f"chat_template {path} is not a Jinja chat template: it never reads `messages`")
