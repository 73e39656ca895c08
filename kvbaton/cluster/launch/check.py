"""`kvbaton serve --check`. The settings may be for other hosts, or for a cluster that runs here already.

So it raises only for what would stop a start where and when they are meant for, and says what it could not tell.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from kvbaton.cluster import Progress, hub
from kvbaton.cluster.credentials import Credentials, lacks_key_file, read_credentials
from kvbaton.cluster.launch.logs import log_setup
from kvbaton.cluster.launch.preflight import (
    check_fit,
    check_one_host,
    check_temporary_folder,
    prepare_release,
    with_local_paths,
)
from kvbaton.cluster.redis_server import RedisUnreachableError, check_redis
from kvbaton.cluster.release import Release, naming_errors
from kvbaton.cluster.sizing.machine import Machine, total_memory
from kvbaton.cluster.sizing.tiers import check_could_write, describe_tiers
from kvbaton.cluster.sizing.vllm import all_ranks, asks_for_gpus
from kvbaton_core.adapters import split_entry
from kvbaton_core.errors import SetupError
from kvbaton_core.rpc.network import free_port
from kvbaton_core.settings import Settings

_TLS_FILES = {"tls_cert", "tls_key"}
_FILES = {"tenant_file", "chat_template", *_TLS_FILES}
_ANY_HOST = Machine(cores=1, free_memory=0, has_vllm=True, has_nixl=True)


def check_settings(settings: Settings, progress: Progress) -> None:
    check = _Check(progress)
    log_setup(settings)
    if settings.ray_address:
        check.for_deployment(settings)
    elif lack := _lack(settings, machine := Machine.probe()):
        check.for_another_machine(settings, lack)
    else:
        check.for_this_machine(settings, machine)
    progress("The settings are in order" + (", as far as they could be checked" if check.skipped else ""))


def _lack(settings: Settings, machine: Machine) -> str | None:
    """Returns what the settings ask for and this machine lacks, which shows that they are meant for another."""
    if machine.gpu_error:  # they may well be meant for this one, and its fault must be told
        return None
    models = settings.each_model
    gpus = sum(all_ranks(model) for model in models if asks_for_gpus(model) and model.engine != "builtin")
    if gpus > len(machine.gpu_memory):
        return f"the workers take {gpus} GPUs, and this machine has {len(machine.gpu_memory)}"
    if any(model.engine == "vllm" for model in models) and not machine.has_vllm:
        return "this machine has no vLLM"
    if any(model.transport == "nixl" for model in models) and not machine.has_nixl:
        return "this machine has no NIXL"
    selectors = [each for model in models for each in model.prefill_hosts + model.decode_hosts + model.router_hosts]
    if any("=" in selector for selector in selectors):
        return "they choose among the hosts of a Ray cluster"
    return None


def _with_engine_for_gpus(settings: Settings) -> Settings:
    is_for_vllm = settings.engine == "auto" and (settings.prefill_gpus or settings.decode_gpus)
    return settings.model_copy(update={"engine": "vllm"}) if is_for_vllm else settings


class _Check:
    def __init__(self, progress: Progress) -> None:
        self.skipped: set[tuple[str, str]] = set()
        self._progress = progress

    def for_deployment(self, settings: Settings) -> None:
        """Checks what this command would read. The hosts are not asked, since Ray may not be up yet."""
        credentials = self._credentials(settings)
        if settings.redis_url:
            check_redis(settings.redis_url, settings.cluster)
        self._describe(prepare_release(settings, credentials, [_ANY_HOST], self._progress))
        self._skip("the hosts' devices, memory, ports and model files", "Ray is not asked")

    def for_another_machine(self, settings: Settings, lack: str) -> None:
        settings = settings.changed(self._without_absent_files).changed(_with_engine_for_gpus)
        credentials = self._credentials(settings)
        if settings.redis_url:
            with self._skipping("Redis", RedisUnreachableError):
                check_redis(settings.redis_url, settings.cluster)
        with self._skipping("the model" + "s" * bool(settings.models), hub.ModelAbsentError):
            self._check_model(prepare_release(settings, credentials, [_ANY_HOST], self._progress))
        self._skip("the fit on the devices, vLLM's own arguments, the ports and the folders", lack)

    def for_this_machine(self, settings: Settings, machine: Machine) -> None:
        settings = with_local_paths(settings)
        credentials = self._credentials(settings)
        check_one_host(settings)
        check_temporary_folder()
        _check_log_folder(settings)
        free_port(settings.host, 0, "--host")
        for port, flag in ((settings.grpc_port, "--grpc-port"), (settings.http_port, "--http-port")):
            with self._skipping(f"that {flag} will be free", SetupError):
                free_port(settings.host, port, flag)
        if settings.redis_url:
            check_redis(settings.redis_url, settings.cluster)
        if machine.gpu_warning:
            self._progress(f"Warning: {machine.gpu_warning}")
        release = prepare_release(settings, credentials, [machine], self._progress)
        check_fit(release, replace(machine, free_memory=total_memory()))
        with self._skipping("that enough memory will be free", SetupError):
            check_fit(release, machine)
        self._check_model(release)

    def _credentials(self, settings: Settings) -> Credentials:
        """Reads them, and makes no key file: a running cluster would reload it, and lock its clients out."""
        if lacks_key_file(settings):
            self._progress(f"api_key_file {settings.api_key_file} is missing, and would be made with one key")
        return read_credentials(settings, self._progress, make_key=False)

    def _without_absent_files(self, settings: Settings) -> Settings:
        """Returns the settings without the files that this machine lacks, and another may have."""
        token_file = (settings.token_source or "").partition("file:")[2]
        paths = {name: getattr(settings, name) for name in _FILES} | {"token_source": token_file}
        absent = {name for name, path in paths.items() if path and not Path(path).expanduser().exists()}
        for name in sorted(absent):
            self._skip(name, f"{paths[name]} is not on this machine")
        if absent & _TLS_FILES:
            absent |= _TLS_FILES
        lora = [entry for entry in settings.lora if Path(split_entry(entry)[1]).expanduser().exists()]
        for entry in settings.lora:
            if entry not in lora:
                self._skip(f"the adapter {entry}", "it is not on this machine")
        return settings.model_copy(update=dict.fromkeys(absent) | {"lora": lora})

    def _check_model(self, release: Release) -> None:
        for model in release.models.values():
            with naming_errors(model.settings, bool(release.others)):
                if not hub.check_files(model.model.source):
                    whose = f" of {model.settings.names[0]}" if release.others else ""
                    self._skip(f"the weights{whose}", "they are not downloaded yet")
        self._describe(release)

    def _describe(self, release: Release) -> None:
        if tiers := describe_tiers(release.with_tiers):
            self._progress(f"KV tiers: {tiers}")

    @contextlib.contextmanager
    def _skipping(self, what: str, kind: type[SetupError]) -> Iterator[None]:
        try:
            yield
        except kind as error:
            self._skip(what, str(error))

    def _skip(self, what: str, reason: str) -> None:
        if (what, reason) not in self.skipped:  # as for a file that all models share
            self.skipped.add((what, reason))
            self._progress(f"Not checked: {what} ({reason})")


def _check_log_folder(settings: Settings) -> None:
    if settings.log_dir:
        try:
            check_could_write(folder := log_setup(settings).path)
        except OSError as error:
            raise SetupError(f"log_dir {folder} cannot be used: {error.strerror}") from None
