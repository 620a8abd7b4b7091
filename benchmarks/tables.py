"""Each benchmark's results as a Markdown table. Times come in seconds, and `reasons` are by a row's name."""

from collections.abc import Mapping, Sequence
from typing import Any

from results import Result

Record = Mapping[str, Any]
NO_REASON = "The reason has not been found."


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.{0 if seconds >= 1 else 2 if seconds >= 1e-4 else 3}f}"


def factor(gain: float) -> str:
    return f"{gain:.{0 if gain >= 10 else 1 if gain >= 2 else 2}f}x"


def span(gains: Sequence[float]) -> str:
    return " to ".join(dict.fromkeys([factor(min(gains)), factor(max(gains))]))


def is_behind(gain: float) -> bool:
    """As it is printed."""
    return round(gain, 2) < 1


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]], align: str) -> str:
    """Padded to read well in a terminal too. `align` has a < or > for each column."""
    widths = (max(3, *map(len, cells)) for cells in zip(header, *rows, strict=True))
    columns = list(zip(align, widths, strict=True))
    rule = ["-" * (width - 1) + (":" if side == ">" else "-") for side, width in columns]
    return "\n".join(
        "| " + " | ".join(f"{cell:{side}{width}}" for cell, (side, width) in zip(row, columns, strict=True)) + " |"
        for row in [header, rule, *rows]
    )


def losses(gains: Mapping[str, float], reasons: Mapping[str, str]) -> str:
    """What follows a table: every row that is behind, under its reason."""
    behind: dict[str, list[str]] = {}
    for name, gain in gains.items():
        if is_behind(gain):
            behind.setdefault(reasons.get(name) or NO_REASON, []).append(f"**{name}**")
    items = "\n".join(f"- {'; '.join(names)}: {reason}" for reason, names in behind.items())
    return f"\n\nWe are behind in these rows:\n\n{items}" if behind else ""


def operators(results: Sequence[Result], reasons: Mapping[str, str]) -> str:
    header = ["Row", "Shape", "mie_ops, ms", "Best peer", "Peer, ms", "Speed-up", "Share of limit"]
    rows = []
    for result in results:
        peer = [result.best_peer, milliseconds(result.peers[result.best_peer]), factor(result.speedup)]
        share = f"{result.share:.0%} of {result.limit_kind}"
        rows.append([result.name, result.shape, milliseconds(result.ours), *peer, share])
    return markdown_table(header, rows, "<<><>>>") + losses({r.name: r.speedup for r in results}, reasons)


def scaling(ratios: Sequence[Record]) -> str:
    rows = [
        [
            row["name"],
            f"{milliseconds(row['case'])} v {milliseconds(row['base'])}",
            f"{row['ratio']:.2f}",
            row["expected"],
        ]
        for row in ratios
    ]
    return markdown_table(["Comparison", "Times, ms", "Ratio", "Expected"], rows, "<>><")


def call_costs(costs: Sequence[Record]) -> str:
    modes = list(costs[0]["seconds"])
    rows = [[row["name"], *(f"{row['seconds'][mode] * 1e6:.1f}" for mode in modes)] for row in costs]
    return markdown_table(["Microseconds for a call from Python", *modes], rows, "<" + ">" * len(modes))


def accelerated(jobs: Sequence[Record], reasons: Mapping[str, str]) -> str:
    header = [
        "Job",
        "Stock f32, ms",
        "Speed-up in f32",
        "Stock bf16, ms",
        "Speed-up in bf16",
        "Our bf16 against stock f32",
    ]
    rows, least = [], {}
    for job in jobs:
        stock, ours, cells = job["stock"], job["ours"], [job["title"]]
        gains = {dtype: seconds / ours[dtype] for dtype, seconds in stock.items()}
        for dtype in ("float32", "bfloat16"):
            cells += [milliseconds(stock[dtype]), factor(gains[dtype])] if dtype in stock else ["", ""]
        across = stock["float32"] / ours["bfloat16"]
        rows.append([*cells, factor(across)])
        least[job["title"]] = min(across, *gains.values())
    return markdown_table(header, rows, "<>>>>>") + losses(least, reasons)


def sparsity(trials: Sequence[Record], reasons: Mapping[str, str]) -> str:
    """The first trial is dense."""
    header = ["Options", "Blocks kept", "Class token's cosine", "Patches' error", "Attention, ms", "Model, ms"]
    rows = []
    for trial in trials:
        quality = [f"{trial['kept']:.0%}", f"{trial['cosine']:.3f}", f"{trial['error']:.1%}"]
        rows.append([trial["title"], *quality, milliseconds(trial["attention"]), milliseconds(trial["model"])])
    gains = {trial["title"]: trials[0]["attention"] / trial["attention"] for trial in trials}
    return markdown_table(header, rows, "<>>>>>") + losses(gains, reasons)


def layers(records: Sequence[Record], reasons: Mapping[str, str]) -> str:
    header = ["Layer", "Tokens", "Before, ms", "After, ms", "Speed-up", "Attention", "Its speed-up"]
    rows, gains = [], {}
    for record in records:
        title, old, new = record["title"] + record["variant"], record["before"], record["after"]
        gains[title] = old["seconds"] / new["seconds"]
        reasons = {**reasons, title: reasons.get(record["title"], "")}
        times = [milliseconds(old["seconds"]), milliseconds(new["seconds"]), factor(gains[title])]
        attention = [f"{old['attention'] / old['seconds']:.0%}", factor(old["attention"] / new["attention"])]
        rows.append(
            [title, str(record["tokens"]), *times, *attention, str(old["bytes"] >> 20), str(new["bytes"] >> 20)]
        )
    return markdown_table([*header, "Before, MiB", "After, MiB"], rows, "<>>>>>>>>") + losses(gains, reasons)


def serving(figures: Record) -> str:
    header = ["Layer", "Experts", "Step", "Layer, ms", "Limit, ms", "In our operators", "Over stock", "vLLM, ms"]
    rows, gains = [], {}
    for step in figures["steps"]:
        layer, rest = step["layer"], step["whole"] - step["layer"]
        cells = [step["model"], str(step["experts"]), step["name"], milliseconds(layer)]
        cells += [milliseconds(step["limit"]), f"{step['kernels'] / layer:.0%}"] if step["is_ours"] else ["", ""]
        cells += [factor(step["stock"] / step["whole"]) if step["stock"] else "", milliseconds(rest)]
        rows.append([*cells, f"{step['tokens'] / (step['depth'] * layer + step['head'] + rest):.2f}"])
        if step["stock"]:
            gains[f"{step['model']}, {step['name']}"] = step["stock"] / step["whole"]
    table = markdown_table([*header, "Whole model, tokens/s (estimate)"], rows, "<><>>>>>>")
    setting = f"The context is {figures['context']} tokens, in {figures['versions']}."
    return f"{setting}\n\n{table}{losses(gains, dict.fromkeys(gains, str(figures['reason'])))}"
