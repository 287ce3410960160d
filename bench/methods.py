"""The recipes that show what each method adds, alone and together."""

from dataclasses import replace

from qpass import PRESETS

_NEAREST = replace(PRESETS["w4a16"], smoothing=None, rotation=None, rounding="nearest")
_ROTATED = replace(_NEAREST, rotation="online")
_GPTQ = replace(PRESETS["w4a16"], rounding="gptq")
# The peer's grid: groups of 64, each with a fine step and a whole zero point.
_PAPER = replace(_NEAREST, group_size=64, step_bits=8)
_W4A4 = replace(PRESETS["w4a4"], rounding="gptq")

METHODS = {
    "nearest": replace(_NEAREST, clip_search=False),
    "clip": _NEAREST,
    "clip, AWQ": replace(_NEAREST, smoothing="awq"),
    "clip, GPTQ": replace(_NEAREST, rounding="gptq"),
    "clip, rotation": _ROTATED,
    "clip, rotation, correction": replace(_ROTATED, correction="fitted"),
    "clip, rotation, curvature": replace(_ROTATED, curvature=True),
    "clip, rotation, GPTQ": _GPTQ,
    "clip, rotation, GPTQ, correction": replace(_GPTQ, correction="fitted"),
    "clip, rotation, GPTQ, curvature": replace(_GPTQ, curvature=True),
    "paper's GPTQ": replace(_PAPER, rounding="gptq", clip_search=False),
    "paper's AWQ": replace(_PAPER, smoothing="awq"),
    "w4a4, GPTQ, online rotation": _W4A4,
    "w4a4, GPTQ, full rotation": replace(_W4A4, rotation="full"),
    "w4a4, GPTQ, learned rotation": replace(_W4A4, rotation="learned"),
}
