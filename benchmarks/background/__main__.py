"""Sets interactive traffic alone against the same arrivals beside an endless supply of background work."""

import argparse
import asyncio

from benchmarks.background import live, simulated
from benchmarks.options import add_model_flag, parse_options


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.background", description=__doc__)
    parser.add_argument("--address", help="a router's gRPC HOST:PORT; without one, it starts a cluster")
    add_model_flag(parser)
    parser.add_argument("--rate", type=float, help="of interactive requests; without one, it looks for the goodput")
    parser.add_argument("--rounds", type=int, default=5, help="each has turns at three rates, alone and beside a batch")
    parser.add_argument("--seconds", type=float, default=13, help="of arrivals in each turn")
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--answer-tokens", type=int, default=32)
    parser.add_argument("--simulated", nargs="*", choices=simulated.CASES, help="these cases, or all, on H100s")
    options = parse_options(parser, rounds=1, seconds=0.3, rate=10, prompt_tokens=16, answer_tokens=4)
    if options.simulated is None:
        asyncio.run(live.measure(options))
    else:
        simulated.measure(options.simulated or list(simulated.CASES), options.smoke)


if __name__ == "__main__":
    main()
