"""Turns the benchmarks' JSON into the tables of docs/performance.md, and the README's chart and figures.

python tests/benchmarks/report.py build/bench.json [--docs FOLDER]
"""

import argparse
import json
import statistics
import sys
from pathlib import Path

import matplotlib.pyplot as plt
from headlines import filled_in
from matplotlib.ticker import LogLocator, NullLocator
from results import Results, best_peer, limit, markdown_tables, speeds

MARKER = "<!-- `make report` writes everything below this line. -->"
QUOTING = ("README.md", "examples/tour.ipynb")
OFF_THE_CHART = ("Host time", "Interfaces", "mask_to_flex", "FusedRotary, mrope", "flash_attn_with_kvcache")
"""Times on the host, and those of cuops against itself."""


def read(path):
    """The results, and the line that says what they were measured on."""
    try:
        run = json.loads(path.read_text())
        results = Results([(entry["extra_info"], entry["stats"]["median"]) for entry in run["benchmarks"]])
        machine = run["machine_info"]
        versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
        return results, f"{machine['gpu']}, {versions}"
    except (OSError, ValueError, KeyError, TypeError) as error:
        sys.exit(f"{path} needs to be the result of `make bench` on a GPU: {error!r}")


def draw(results, machine, path):
    panels = {"the best peer": best_peer, "the memory limit (a copy, a fill or a read)": limit}
    ops = [op for op in results.times if not op.startswith(OFF_THE_CHART)]
    ops = [op for op in ops if any(speeds(results, op, choose)[1] for choose in panels.values())]
    plt.switch_backend("agg")
    figure, axes = plt.subplots(1, 2, figsize=(14, 1.6 + 0.36 * len(ops)), sharey=True, layout="constrained")
    for axis, (title, choose) in zip(axes, panels.items(), strict=True):
        for row, op in enumerate(ops):
            names, ratios = speeds(results, op, choose)
            colors = ["tab:blue" if ratio >= 1 else "tab:red" for ratio in ratios]
            axis.scatter(ratios, [row] * len(ratios), c=colors, alpha=0.65, zorder=3)
            if ratios:
                label = f"{statistics.geometric_mean(ratios):.2f}x {' / '.join(names)}"
                axis.annotate(label, (1.02, row), xycoords=("axes fraction", "data"), va="center", fontsize=8)
        axis.axvline(1, color="black", linewidth=1)
        axis.set(xscale="log", title=f"Speed relative to {title}")
        axis.xaxis.set(major_locator=LogLocator(2), major_formatter="{x:g}x", minor_locator=NullLocator())
        axis.title.set_size(10)
        axis.grid(alpha=0.25)
    axes[0].set_yticks(range(len(ops)), ops)
    axes[0].invert_yaxis()
    figure.supxlabel(f"A dot is a shape, and red is slower. Labels are geometric means.\n{machine}", fontsize=8)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("json", type=Path)
    parser.add_argument("--docs", type=Path, default=Path(__file__).parents[2] / "docs")
    arguments = parser.parse_args()

    results, machine = read(arguments.json)
    page = arguments.docs / "performance.md"
    prose = page.read_text().partition(MARKER)[0] if page.exists() else ""
    draw(results, machine, arguments.docs / "performance.png")
    page.write_text(f"{prose}{MARKER}\n\nMeasured on: {machine}.\n\n{markdown_tables(results)}\n")
    quoting = [path for name in QUOTING if (path := arguments.docs.parent / name).exists()]
    for path in quoting:
        path.write_text(filled_in(path.read_text(encoding="utf-8"), results), encoding="utf-8")
    print(f"Wrote {page}, performance.png beside it, and the figures in", *quoting)


if __name__ == "__main__":
    main()
