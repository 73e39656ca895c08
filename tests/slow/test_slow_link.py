"""`kvbaton serve` in a network namespace of its own, whose kernel throttles the address that carries KV."""

import re
import sys

import pytest

from tests.support.programs import KVBATON, need_program
from tests.support.served import Served

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="namespaces are for Linux")]

_THROTTLE = """
ip link set lo up mtu 1500
ip address add 127.0.1.2/32 dev lo
tc qdisc add dev lo root handle 1: htb
tc class add dev lo parent 1: classid 1:1 htb rate 4mbit
tc filter add dev lo parent 1: protocol ip u32 match ip src 127.0.1.2/32 flowid 1:1
exec "$@"
"""


def test_start_up_warns_of_a_link_that_is_slower_than_prefill(tiny_model):
    for program in ("ip", "tc"):
        need_program(program)
    command = [need_program("unshare"), "--map-root-user", "--net", "sh", "-ec", _THROTTLE, "sh", KVBATON]
    served = Served(tiny_model, command, kv_interface="127.0.1.2/32")
    try:
        served.wait_for("kvbaton is ready")
        warning = r"Warning: the link is too slow .* at (\S+) MB/s over grpc, and prefill makes it at (\S+) MB/s"
        link, prefill = map(float, re.search(warning, served.output).groups())
        assert 0.2 <= link <= 0.5 < prefill
    finally:
        served._stop()  # its ports cannot be reached from here, and it has had no request
