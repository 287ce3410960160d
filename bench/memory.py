"""Memory as Linux counts it. Elsewhere there is no figure, and no limit."""

import ctypes
import gc
import math
import re
import sys
from pathlib import Path

IS_LINUX = sys.platform == "linux"


def reset_peak() -> None:
    """Gives back what building and compiling left behind, and counts the peak from here."""
    gc.collect()
    if IS_LINUX:
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)
        Path("/proc/self/clear_refs").write_text("5")


def peak_bytes() -> int:
    return _field("/proc/self/status", "VmHWM") if IS_LINUX else 0


def resident_bytes() -> int:
    return _field("/proc/self/status", "VmRSS") if IS_LINUX else 0


def available_bytes() -> float:
    return _field("/proc/meminfo", "MemAvailable") if IS_LINUX else math.inf


def _field(path: str, name: str) -> int:
    return 1024 * int(re.search(rf"{name}:\s*(\d+) kB", Path(path).read_text())[1])
