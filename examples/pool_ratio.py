"""A pool-ratio experiment: the same load on each split of a running cluster's workers, which it then puts back.

    kvbaton serve --prefill 1 --decode 2 --placement split
    python examples/pool_ratio.py --input 512 --output 32 --rate 0.5 --requests 20

Its flags go to `kvbaton bench`. `kvbaton sweep` is the thorough form, with repeats, intervals and plots.
"""

import json
import subprocess
import sys


def kvbaton(*arguments: object) -> str:
    done = subprocess.run([sys.executable, "-m", "kvbaton", *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr or done.stdout)
    return done.stdout


def measure(prefill: int, decode: int) -> str:
    kvbaton("scale", "--prefill", prefill, "--decode", decode)
    run = json.loads(kvbaton("bench", "--json", *sys.argv[1:]))["runs"][-1]
    ttft, tpot = ((run[name] or {}).get("p90", 0) for name in ("ttft_ms", "tpot_ms"))
    return f"{prefill}:{decode:<6}{run['attainment']:>14.0%}{ttft:>15,.0f} ms{tpot:>13,.1f} ms"


def main() -> None:
    status = json.loads(kvbaton("status", "--json"))
    pools, workers = status["pools"], sum(status["pools"].values())
    print("P:D     within targets          TTFT p90        TPOT p90")
    try:
        for prefill in range(workers):  # with no prefill pool, each worker runs its requests whole
            print(measure(prefill, workers - prefill), flush=True)
    finally:
        fixed = ("--prefill", pools.get("prefill", 0), "--decode", pools.get("decode", 0))
        kvbaton("scale", *(("--workers", workers) if status["roles_move"] else fixed))
        if status["scaling"] and status["scaling"]["on"]:
            kvbaton("scale", "--auto")


if __name__ == "__main__":
    main()
