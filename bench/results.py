"""What a run of the speed benchmark found, and its JSON file. Jobs go by their names."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any


@dataclass
class Limits:
    bytes_a_second: float
    instruction: str
    # Multiply-adds a second: of that instruction on registers alone, and of one large product.
    integer_peak: float
    float32_product: float
    qpass_int8_product: float


@dataclass
class Row:
    is_quickly_rounded: bool = False
    # The rows of one group were in memory together, and took turns.
    group: int = 0
    weight_bytes: int = 0
    peak_bytes: int = 0
    # Of the process before it had a model. Even llama.cpp's has imported torch.
    idle_bytes: int = 0
    first_result_seconds: float = 0
    # Tokens a second in each turn, and the KL at each position scored.
    rates: dict[str, list[float]] = field(default_factory=dict)
    divergences: dict[str, list[float]] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    def rate(self, job: str) -> float:
        """The median, or 0 if the job was not run."""
        return statistics.median(self.rates.get(job, [0]))


@dataclass
class Results:
    title: str
    # The model, the machine and the options, for the reader.
    settings: dict[str, Any]
    jobs: list[str]
    rows: dict[str, Row]
    limits: Limits | None = None
    multiply_adds_a_token: dict[str, float] = field(default_factory=dict)
    is_complete: bool = False

    def save(self, path: Path) -> None:
        unfinished = path.with_name(path.name + ".part")
        unfinished.write_text(json.dumps(asdict(self), indent=1) + "\n")
        unfinished.replace(path)


def load(path: Path) -> Results:
    saved = json.loads(path.read_text())
    rows = {name: Row(**row) for name, row in saved["rows"].items()}
    return Results(**saved | {"rows": rows, "limits": saved["limits"] and Limits(**saved["limits"])})
