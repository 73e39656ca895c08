"""The files that the settings name on the head, such as the API keys, which a new head needs as they last were."""

import contextlib
import shutil
from pathlib import Path

from kvbaton.cluster import Progress
from kvbaton.cluster.host.membership import ROOT
from kvbaton_core.decisions.calibration import SUFFIX
from kvbaton_core.errors import SetupError
from kvbaton_core.settings_loader import load_settings


def read_files(last: dict[str, bytes]) -> dict[str, bytes]:
    """Returns the files' contents, by their names in the settings. What cannot be read now stays as in `last`."""
    try:
        names = _names()
    except (SetupError, OSError):  # after a rollout, they may have settings that this process's code does not know
        names = list(last)
    files = {name: last[name] for name in names if name in last}
    for name in names:
        with contextlib.suppress(OSError):
            if _path(name).is_file():
                files[name] = _path(name).read_bytes()
    return files


def _names() -> list[str]:
    settings = load_settings(ROOT / "src" / "settings.yaml")
    names = [settings.api_key_file, settings.tenant_file, settings.tls_cert, settings.tls_key]
    names += (model.chat_template for model in settings.each_model)
    kind, _, token_file = (settings.token_source or "").partition(":")
    names.append(token_file.strip() if kind == "file" else None)
    for place in settings.calibrations:
        names += [place, *(f"{place}/{path.name}" for path in _path(place).glob(f"*{SUFFIX}"))]
    return list(filter(None, names))


def write_files(files: dict[str, bytes], progress: Progress, replace: bool) -> None:
    """Writes the files that are missing. With `replace`, one that differs is set aside, and written too."""
    for name, content in files.items():
        path = _path(name)
        try:
            if path.exists():
                if not replace or path.read_bytes() == content:
                    continue
                progress(f"Kept this host's own {name} as {shutil.copy(path, f'{path}.old')}")
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.touch(mode=0o600)
            path.write_bytes(content)
        except OSError as error:
            raise SetupError(f"cannot write the last head's {name} on this host: {error.strerror}") from None
        progress(f"Restored {name} as the last head had it")


def _path(name: str) -> Path:
    return Path.home() / Path(name).expanduser()  # `ray up` runs its commands in the home folder
