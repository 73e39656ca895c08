"""`kvbaton profile`."""

import re
from typing import TYPE_CHECKING, Annotated

from kvbaton.cli.flags import AsJson, ModelsOut, flag, within
from kvbaton.cli.presenting import output_folder, present
from kvbaton.cli.progress import progress, run_until_stopped
from kvbaton.cli.terminal import Address, ApiKey, Model, Tls
from kvbaton.connection import Connection
from kvbaton_core.errors import SetupError

if TYPE_CHECKING:
    from kvbaton.planner.profile import Profile


def profile(
    worker: Annotated[str | None, flag("ID", "The worker to time. Default: one of the prefill pool.")] = None,
    device: Annotated[str | None, flag("NAME", "What plans should call its device, such as h100.")] = None,
    max_prompt: Annotated[int, flag("TOKENS", "The longest prompt. Default: 16384, less on a slow device.")] = 16_384,
    max_streams: Annotated[int, flag("N", "The largest batch. Default: 256, less on a slow device.")] = 256,
    model: Model = None,
    address: Address = None,
    api_key: ApiKey = None,
    tls: Tls = None,
    out: ModelsOut = None,
    as_json: AsJson = False,
) -> None:
    """Time prefill, decode and transfer on an idle cluster, and save a profile for `plan` and `sweep`."""
    from kvbaton.bench.cluster import Cluster
    from kvbaton.bench.profile_report import profile_report
    from kvbaton.bench.profiler import Scope, take_profile

    within(max_prompt, 16, 2**24, "--max-prompt")
    within(max_streams, 2, 4096, "--max-streams")
    if device is not None and not re.fullmatch(r"[\w.-]{1,40}", device):
        raise SetupError(f"--device should be up to 40 letters, digits, dots and dashes (got {device[:40]!r})")
    cluster, folder = Cluster(Connection.to(address, api_key, tls), model or ""), output_folder(out, "profile", model)

    async def measure() -> "Profile":
        async with cluster:
            await cluster.check_can_be_pinned()
            return await take_profile(cluster, Scope(worker, device, max_prompt, max_streams), show)

    with progress() as show:
        measured = run_until_stopped(measure())
    present(profile_report(measured, cluster.notes), folder, as_json)
