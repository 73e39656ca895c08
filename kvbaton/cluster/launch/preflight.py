"""`kvbaton serve --check`: what can be told without starting a process or downloading the weights."""

from kvbaton.cluster import Progress
from kvbaton.cluster.credentials import read_credentials
from kvbaton.cluster.launch.local import check_local_cluster
from kvbaton.cluster.release import prepare_release
from kvbaton.cluster.sizing.machine import Machine
from kvbaton_core.settings import Settings


def check_settings(settings: Settings, progress: Progress) -> None:
    if not settings.ray_address:
        check_local_cluster(settings, Machine.probe(), progress)
        return
    # The hosts are not asked, since Ray may not be up yet. So nothing is held against them.
    any_host = Machine(cores=1, free_memory=0, has_vllm=True, has_nixl=True)
    prepare_release(settings, read_credentials(settings, progress), [any_host], progress)
