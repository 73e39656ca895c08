"""Checks each `*.jinja` in a folder, and prints a table. It exits with 1 if any template is read wrongly."""

import argparse
from collections import Counter
from pathlib import Path

from benchmarks.templates.round_trip import check


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.templates", description=__doc__)
    parser.add_argument("folder", type=Path, help="`make .templates/fetched` puts real ones in .templates")
    folder = parser.parse_args().folder
    if not (paths := sorted(folder.glob("*.jinja"))):
        parser.error(f"there is no *.jinja file in {folder}")
    print("| Template | Thinking | Calls | Result | Why |\n|---|---|---|---|---|")
    counts, already_cut = Counter[str](), set[object]()
    for path in paths:
        verdict = check(path.read_text("utf-8-sig", errors="replace"), already_cut)
        counts[verdict.result] += 1
        cells = (" ".join(cell.split()).replace("|", "\\|") for cell in (path.stem, *verdict))
        print(f"| {' | '.join(cells)} |", flush=True)
    print(f"\n{counts['round trip']} round trip, {counts['refused']} refused, {counts['wrong']} wrong")
    return int(counts["wrong"] > 0)


if __name__ == "__main__":
    raise SystemExit(main())
