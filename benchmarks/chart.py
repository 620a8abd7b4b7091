"""Draws speed-ups: the headline ones as bars, and each operator's rows as dots, grouped by job."""

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from results import Result
from tables import factor, is_behind, span

AHEAD, BEHIND, INK, FAINT = "#1763b8", "#d9650b", "#1f2328", "#59636e"
# The font stays text, and the ids are fixed, so that an SVG is small and redraws to the same bytes.
STYLE: dict[Any, Any] = {"font.size": 11, "text.color": INK, "svg.fonttype": "none", "svg.hashsalt": "mie_ops"}


def draw_job(axes: Axes, job: str, lines: dict[str, list[Result]]) -> None:
    edges = axes.get_yaxis_transform()  # x across the panel, y in lines
    for line, results in enumerate(lines.values()):
        gains = [result.speedup for result in results]
        colours = [BEHIND if is_behind(gain) else AHEAD for gain in gains]
        axes.hlines(line, min(gains), max(gains), color="#c5d6ea", linewidth=3)
        axes.scatter(gains, [line] * len(gains), s=64, c=colours, edgecolors="white", linewidths=0.7, zorder=3)
        axes.text(1.02, line, span(gains), transform=edges, va="center")
    axes.axvline(1, color=INK, linewidth=1)
    axes.set_title(job, loc="left", fontsize=11, weight="bold", pad=4)
    axes.set_yticks(range(len(lines)), list(lines))
    axes.set(ylim=(len(lines) - 0.4, -0.6), axisbelow=True, facecolor="#f6f8fa")
    axes.tick_params(which="both", length=0)
    axes.grid(axis="x", color="#d8dde3")
    axes.spines[:].set_visible(False)


def draw(jobs: dict[str, dict[str, list[Result]]], caption: str, path: Path) -> None:
    """The suffix of `path` chooses the format, such as .png or .svg."""
    gains = [result.speedup for lines in jobs.values() for results in lines.values() for result in results]
    left, right = min(0.5, *gains) / 1.15, max(4, *gains) * 1.15
    ticks = [2.0**power for power in range(-6, 12) if left < 2.0**power < right]
    heights = [len(lines) + 0.2 for lines in jobs.values()]
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(8.5, 1 + 0.32 * len(jobs) + 0.25 * sum(heights)), layout="constrained")
        panels = figure.subplots(len(jobs), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
        panels[-1].set(
            xscale="log", xlim=(left, right), xlabel="Speed-up over the best peer, with a dot for each shape"
        )
        panels[-1].set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
        panels[-1].set_xticks([], minor=True)
        for axes, (job, lines) in zip(panels, jobs.items(), strict=True):
            draw_job(axes, job, lines)
        figure.supxlabel(caption, fontsize=9, color=FAINT)
        save(figure, path)


def draw_bars(groups: list[dict[str, float]], path: Path) -> None:
    labels, gains = zip(*(bar for group in groups for bar in group.items()), strict=True)
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(8.5, 0.7 + 0.3 * len(gains)), layout="constrained")
        axes = figure.subplots()
        bars = axes.barh(labels, gains, 0.62, color=[BEHIND if is_behind(gain) else AHEAD for gain in gains])
        axes.bar_label(bars, [factor(gain) for gain in gains], padding=4)
        axes.axvline(1, color=INK, linewidth=1)
        axes.set(xlim=(0, 1.12 * max(gains)), xticks=[], xlabel="Speed-up over the peer in the table; the line is 1x")
        axes.invert_yaxis()
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
        save(figure, path)


def save(figure: Figure, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100, metadata={"Date": None} if path.suffix == ".svg" else None)
