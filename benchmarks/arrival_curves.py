"""Draws time per token and TTFT against the arrival rate, for each shape and server in a file of benchmarks.serving.

python -m benchmarks.arrival_curves docs/arrivals.csv docs/arrivals.svg
"""

import argparse
import csv
from collections import defaultdict
from pathlib import Path

from matplotlib import pyplot, ticker

_ROWS = {"ms_per_token": "Mean time per token, ms", "ttft_p95_ms": "TTFT p95, ms"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("figures", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    curves: dict[str, dict[str, list[dict[str, str]]]] = defaultdict(lambda: defaultdict(list))
    for row in csv.DictReader(arguments.figures.read_text().splitlines()):
        curves[row["shape"]][row["server"]].append(row)

    pyplot.rcParams.update(
        {"svg.fonttype": "none", "svg.hashsalt": "", "axes.spines.top": False, "axes.spines.right": False}
    )
    size = 2 + 2.2 * len(curves), 4.6
    figure, axes = pyplot.subplots(
        len(_ROWS), len(curves), sharex="col", figsize=size, squeeze=False, layout="constrained"
    )
    for (shape, servers), (top, bottom) in zip(curves.items(), axes.T, strict=True):
        for panel, column in zip((top, bottom), _ROWS, strict=True):
            for server, rows in sorted(servers.items()):
                points = sorted((float(row["rate"]), float(row[column])) for row in rows)
                panel.plot(*zip(*points, strict=True), marker="o", label=server)
            panel.grid(alpha=0.3)
        top.set(title=shape, xlim=0, ylim=0)
        bottom.set(xlabel="Requests/s", yscale="log")
        bottom.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 3)))
        bottom.yaxis.set(major_formatter="{x:,.0f}", minor_formatter=ticker.NullFormatter())
    for panel, label in zip(axes[:, 0], _ROWS.values(), strict=True):
        panel.set_ylabel(label)
    axes[0, 0].legend(frameon=False)
    figure.savefig(arguments.picture, metadata={"Date": None})


if __name__ == "__main__":
    main()
