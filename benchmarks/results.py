"""A benchmark run's figures, as JSON and as a Markdown table."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path


@dataclass
class Result:
    """One row. Times are in seconds."""

    name: str
    operator: str
    shape: str
    ours: float
    peers: dict[str, float]
    limit: float
    limit_kind: str  # "FMA", "copy" or "read"

    @property
    def best_peer(self) -> str:
        return min(self.peers, key=self.peers.__getitem__)

    @property
    def share(self) -> float:
        return self.limit / self.ours

    @property
    def peer_share(self) -> float:
        return self.limit / self.peers[self.best_peer]

    @property
    def speedup(self) -> float:
        return self.peers[self.best_peer] / self.ours


@dataclass
class Report:
    machine: str
    peak_flops: float
    results: list[Result]
    bf16_peak_flops: float | None = None

    @classmethod
    def load(cls, path: Path) -> "Report":
        saved = json.loads(path.read_text())
        return cls(**saved | {"results": [Result(**result) for result in saved["results"]]})

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(asdict(self), indent=2) + "\n")

    @property
    def caption(self) -> str:
        bf16 = f", bf16 peak {self.bf16_peak_flops / 1e9:.0f}" if self.bf16_peak_flops else ""
        return f"{self.machine}; f32 FMA peak {self.peak_flops / 1e9:.0f} GFLOP/s{bf16}"

    def least_time(self, flops: float, bf16_share: float) -> float:
        """With each product at the peak of the unit that it runs on."""
        return flops * (bf16_share / (self.bf16_peak_flops or self.peak_flops) + (1 - bf16_share) / self.peak_flops)

    def markdown(self) -> str:
        header = ["Row", "Shape", "mie_ops ms", "Best peer", "Peer ms", "Speed-up", "Share of limit"]
        rows = [
            [
                result.name,
                result.shape,
                milliseconds(result.ours),
                result.best_peer,
                milliseconds(result.peers[result.best_peer]),
                f"{result.speedup:.2f}x",
                f"{result.share:.0%} of {result.limit_kind}",
            ]
            for result in self.results
        ]
        return f"{self.caption}\n\n{markdown_table(header, rows, align='<<><>>>')}"


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.{2 if seconds >= 1e-4 else 3}f}"


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]], align: str) -> str:
    """Padded to read well in a terminal too. `align` has a < or > for each column."""
    columns = list(zip(align, (max(map(len, cells)) for cells in zip(header, *rows, strict=True)), strict=True))
    rule = ["-" * (width - 1) + (":" if side == ">" else "-") for side, width in columns]
    return "\n".join(
        "| " + " | ".join(f"{cell:{side}{width}}" for cell, (side, width) in zip(row, columns, strict=True)) + " |"
        for row in [header, rule, *rows]
    )
