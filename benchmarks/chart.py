"""Draws every row of a report against PyTorch and the machine's limit."""

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from results import Report, Result

OURS, PEER, INK, FAINT = "#1763b8", "#b4bac2", "#1f2328", "#6a737d"
LIMITS = {
    "FMA": "Bound by arithmetic: share of the peak of the units in use",
    "copy": "Bound by memory: share of the speed of a plain copy",
    "read": "Bound by memory: share of the rate at which it can be read",
}
# The font stays text, and the ids are fixed, so that an SVG is small and redraws to the same bytes.
STYLE: dict[Any, Any] = {"font.size": 9.5, "text.color": INK, "svg.fonttype": "none", "svg.hashsalt": "mie_ops"}


def draw_panel(axes: Axes, results: list[Result], title: str, right: float) -> None:
    series = [
        ("mie_ops", OURS, INK, -0.19, [result.share for result in results]),
        ("best peer", PEER, FAINT, 0.19, [result.peer_share for result in results]),
    ]
    for label, colour, ink, offset, shares in series:
        bars = axes.barh([row + offset for row in range(len(results))], shares, 0.38, color=colour, label=label)
        axes.bar_label(bars, [f"{share:.0%}" for share in shares], padding=3, fontsize=8, color=ink)
    axes.axvline(1, color=INK, linestyle="--", linewidth=1, label="the machine's limit")

    edges = axes.get_yaxis_transform()  # x across the panel, y in rows
    for row, result in enumerate(results):
        axes.text(-0.012, row - 0.17, result.operator, transform=edges, ha="right", va="center")
        axes.text(-0.012, row + 0.24, result.shape, transform=edges, ha="right", va="center", size=7.5, color=FAINT)
        axes.text(1.08, row, f"{result.speedup:.2f}x", transform=edges, ha="right", va="center", weight="bold")
    axes.annotate("speed-up", (1.08, 1), (0, 6), "axes fraction", "offset points", ha="right", weight="bold")

    axes.set_title(title, loc="left", fontsize=10, weight="bold")
    axes.set(xlim=(0, right), ylim=(len(results) - 0.4, -0.6), yticks=[], axisbelow=True)
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.tick_params(length=0, colors=FAINT)
    axes.grid(axis="x", color="#e8eaed")
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(report: Report, path: Path) -> None:
    """The suffix of `path` chooses the format, such as .png or .svg."""
    groups = {title: [r for r in report.results if r.limit_kind == kind] for kind, title in LIMITS.items()}
    groups = {title: results for title, results in groups.items() if results}
    right = max(1.03, *(1.08 * max(result.share, result.peer_share) for result in report.results))
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(10, 0.9 + 0.6 * len(groups) + 0.38 * len(report.results)), layout="constrained")
        heights = [len(results) + 0.2 for results in groups.values()]
        panels = figure.subplots(len(groups), squeeze=False, height_ratios=heights)[:, 0]
        for axes, (title, results) in zip(panels, groups.items(), strict=True):
            draw_panel(axes, results, title, right)
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
        figure.supxlabel(report.caption, fontsize=8.5, color=FAINT)
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=130, metadata={"Date": None} if path.suffix == ".svg" else None)
