"""A tier's folder. These calls block, for good if its file system hangs, and raise `OSError`.

    kvbaton-kv-1/            the version of this format; only its owner may enter
      id                     tells workers on different hosts whether they see the same folder
      size                   the size that was last set, for clusters that set none
      <format>/format.json   the model and the page format
      <format>/<tenant>/     one tenant's segments. A file's modification time is its priority

Nothing else is read or removed, so the folder that the user names may hold other files.
"""

import json
import os
import re
import secrets
import shutil
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from kvbaton_core.hashing import cache_root
from kvbaton_core.kv.page_files import SUFFIX
from kvbaton_core.registry.interface import SegmentEntry
from kvbaton_core.tiers.segments import FILE_NAME

VERSION = 1
HOST_MEMORY = Path("/dev/shm")
_TEMPORARY = f".tmp{SUFFIX}"
_DIGEST = re.compile("[0-9a-f]{16,32}")
_ABANDONED_SECONDS = 600
_MOST_SPARE_BYTES, _SPARE_SHARE = 1 << 30, 0.05  # of the file system, left to its other users


def host_path(cluster: str) -> Path:
    """Returns where a cluster's workers on this host keep the tier in its memory."""
    return HOST_MEMORY / f"kvbaton-{os.getuid()}-{cluster}"


def remove_abandoned_host_tiers() -> None:
    """Frees the memory of clusters that were killed. Those that run renew their `id` at every scan."""
    for path in HOST_MEMORY.glob(host_path("*").name):
        with suppress(OSError):  # it may be anyone's file
            if (Folder(path).path / "id").stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                shutil.rmtree(path, ignore_errors=True)


def temporary_name(name: str) -> str:
    return f"{name.removesuffix(SUFFIX)}.{secrets.token_hex(4)}{_TEMPORARY}"


class Folder:
    def __init__(self, parent: Path) -> None:
        self.path = parent / f"kvbaton-kv-{VERSION}"

    def open(self) -> str:
        """Makes the folder if it is missing, keeps it private, and returns its id."""
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        if self.path.parent.parent == HOST_MEMORY and self.path.parent.lstat().st_uid != os.getuid():
            raise PermissionError(0, "it belongs to another user")
        self.path.mkdir(0o700, exist_ok=True)
        self.path.chmod(0o700)
        return self._identify()

    def settle_size(self, given_bytes: int | None) -> int | None:
        """Returns the size that is given, having recorded it, or else the one on record."""
        (file := self.path / "size").touch(0o600)
        recorded = file.read_text(errors="replace")
        if given_bytes and recorded != f"{given_bytes:d}\n":
            (draft := file.with_name(temporary_name(file.name))).touch(0o600)
            try:  # a worker that read half of it would evict too much
                draft.write_text(f"{given_bytes:d}\n")
                draft.replace(file)
            finally:
                draft.unlink(missing_ok=True)
        return given_bytes or (int(recorded) if re.fullmatch("[0-9]{1,19}\n", recorded) else None)

    def prepare(self, format_id: str, description: str, folders: set[str]) -> int:
        """Makes the folders for new segments. Returns how many more bytes the file system can spare."""
        if not self.path.exists():  # someone has removed it
            self.open()
        (self.path / format_id).mkdir(0o700, exist_ok=True)
        (file := self.path / format_id / "format.json").touch(0o600)
        if file.read_text(errors="replace") != description:
            file.write_text(description)
        for folder in folders:
            (self.path / folder).mkdir(0o700, exist_ok=True)
        total, _, free = shutil.disk_usage(self.path)
        return free - min(_MOST_SPARE_BYTES, int(_SPARE_SHARE * total))

    def publish(self, temporary: str, name: str, priority: float) -> bool:
        """Names a finished segment, unless it has been cleared. There is no fsync: a torn file fails its checksum."""
        try:
            os.utime(self.path / temporary, (priority, priority))
            (self.path / temporary).replace(self.path / name)
        except FileNotFoundError:
            return False
        return True

    def update(self, priorities: Mapping[str, float | None]) -> list[str]:
        """Sets each file's priority, or removes it for None. Returns those that should be there and are not."""
        missing = []
        for name, priority in priorities.items():
            if priority is None:
                with suppress(FileNotFoundError, IsADirectoryError, PermissionError):  # or it would block the rest
                    (self.path / name).unlink()
                continue
            try:
                os.utime(self.path / name, (priority, priority))
            except (FileNotFoundError, PermissionError):
                missing.append(name)
        return missing

    def scan(self) -> dict[str, SegmentEntry]:
        """Returns every segment, and removes the files that writers left unfinished."""
        found = {}
        for folder in self._tenant_folders():
            prefix = folder.relative_to(self.path).as_posix()
            with suppress(FileNotFoundError), os.scandir(folder) as files:
                for file in files:
                    with suppress(FileNotFoundError):  # another worker has just evicted it
                        status = file.stat(follow_symlinks=False)
                        if FILE_NAME.fullmatch(file.name) and file.is_file(follow_symlinks=False):
                            found[f"{prefix}/{file.name}"] = SegmentEntry(status.st_size, status.st_mtime)
                        elif file.name.endswith(_TEMPORARY) and status.st_ctime < time.time() - _ABANDONED_SECONDS:
                            Path(file).unlink()
        return found

    def clear(self, tenant: str | None = None, checkpoint: str = "") -> int:
        """Removes every segment, or only those of a tenant, of a model's weights hash, or both. Returns their size."""
        size_bytes = 0
        for folder in self._tenant_folders():
            if _may_belong_to(tenant, checkpoint, folder):
                for file in (file for file in _list(folder) if file.name.endswith(SUFFIX)):
                    with suppress(FileNotFoundError):
                        size = file.lstat().st_size
                        file.unlink()
                        size_bytes += size
        return size_bytes

    def _identify(self) -> str:
        """Returns the id, having written one if there is none. Of two written at once, the next scans find the last."""
        (file := self.path / "id").touch(0o600)
        if not _DIGEST.fullmatch(found := file.read_text(errors="replace")):
            file.write_text(found := secrets.token_hex(8))
        return f"{found}-{file.stat().st_ino:x}"  # so that a copy of the folder does not pass for it

    def _tenant_folders(self) -> list[Path]:
        return [folder for format_folder in _digest_folders(self.path) for folder in _digest_folders(format_folder)]


def _digest_folders(parent: Path) -> list[Path]:
    return [path for path in _list(parent) if _DIGEST.fullmatch(path.name) and path.is_dir() and not path.is_symlink()]


def _list(folder: Path) -> list[Path]:
    """Returns a folder's contents. `glob` would pass one that it may not read for an empty one."""
    try:
        return list(folder.iterdir())
    except FileNotFoundError:
        return []


def _may_belong_to(tenant: str | None, checkpoint: str, folder: Path) -> bool:
    """Returns whether the folder is the tenant's and the model's. If its model is not known, it may be."""
    if tenant is None and not checkpoint:
        return True
    try:
        own = json.loads((folder.parent / "format.json").read_bytes())["checkpoint"]
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        return True
    return checkpoint in ("", own) and (tenant is None or folder.name == cache_root(own, tenant).hex())
