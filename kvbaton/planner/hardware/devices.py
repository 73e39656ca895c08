"""Accelerators, by their makers' figures."""

import math
import re
from dataclasses import dataclass, replace
from typing import Self

from kvbaton.planner.hardware.models import Arithmetic
from kvbaton_core.errors import SetupError, did_you_mean

_PCIE = 25.0


@dataclass(frozen=True, slots=True)
class Device:
    name: str
    tflops: float
    """Dense, in bfloat16."""
    memory_gb: float
    memory_gb_per_second: float
    peer_gb_per_second: float = _PCIE
    """The bandwidth to the other devices of its fabric, each way."""
    fp8_tflops: float = 0
    fp4_tflops: float = 0
    attention: str = "flash-attention"
    """vLLM's usual back end there, which decides the layout of a page."""
    ray_name: str | None = None
    per_host: int = 8
    per_fabric: int = 8
    """How many reach each other at `peer_gb_per_second`. The rest are reached over the network."""

    def on_hosts_of(self, count: int) -> Self:
        """Returns the device with so many to a host, where its fabric then ends too, unless that spans a rack."""
        return replace(self, per_host=count, per_fabric=count if self.per_fabric == self.per_host else self.per_fabric)

    def with_8_bit_kv(self) -> Self:
        """Returns the device with its back end for 8-bit KV, which FlashAttention reads only on Hopper."""
        falls_back = self.attention == "flash-attention" and self.name not in ("h100", "h200")
        return replace(self, attention="flashinfer") if falls_back else self

    def flops(self, arithmetic: Arithmetic) -> float:
        """Returns the rate in that type, or in bfloat16 if the device lacks it."""
        return 1e12 * ({"fp8": self.fp8_tflops, "fp4": self.fp4_tflops}.get(arithmetic) or self.tflops)


PRESETS = {
    device.name: device
    for device in (
        Device("a100", 312, 80, 2039, 300, ray_name="A100"),
        Device("h100", 989, 80, 3350, 450, 1978, ray_name="H100"),
        Device("h200", 989, 141, 4800, 450, 1978, ray_name="H200"),
        Device("b200", 2250, 180, 7700, 900, 4500, 9000, "flashinfer", "B200"),
        Device("b300", 2250, 288, 7750, 900, 4500, 14_000, "flashinfer", "B300"),
        Device("gb200", 2500, 199, 8000, 900, 5000, 10_000, "flashinfer", "GB200", per_host=4, per_fabric=72),
        Device("gb300", 2500, 298, 8000, 900, 5000, 15_000, "flashinfer", "GB300", per_host=4, per_fabric=72),
        Device("l4", 121, 24, 300, fp8_tflops=242, ray_name="L4"),
        Device("l40s", 362, 48, 864, fp8_tflops=724, ray_name="L40S"),
        Device("a10g", 70, 24, 600, ray_name="A10G"),
        Device("mi300x", 1307, 192, 5300, 300, 2614, attention="rocm", ray_name="AMD-Instinct-MI300X-OAM"),
        Device("mi325x", 1307, 256, 6000, 300, 2614, attention="rocm", ray_name="AMD-Instinct-MI325X-OAM"),
    )
}


def find_device(text: str) -> Device:
    """Returns the device that `text` names: a preset, or NAME:TFLOPS:GB:GB/S."""
    name, *figures = text.strip().lower().split(":")
    if not figures:
        if (preset := re.sub(r"[-_ ](80|80gb|sxm)$", "", name)) not in PRESETS:
            forms = f"one of {', '.join(PRESETS)}, or NAME:TFLOPS:GB:GB/S"
            raise SetupError(f"--gpu should be {forms} (got {text[:40]!r}); {did_you_mean(name, PRESETS)}")
        return PRESETS[preset]
    try:
        tflops, memory, bandwidth = map(float, figures)
    except ValueError:
        tflops = memory = bandwidth = math.nan
    if not re.fullmatch(r"[\w.-]{1,40}", name) or not all(0.01 <= each <= 1e6 for each in (tflops, memory, bandwidth)):
        raise SetupError(f"--gpu should have a name and three figures, such as rtx4090:165:24:1008 (got {text[:40]!r})")
    return Device(name, tflops, memory, bandwidth)
