"""Rotate each residual stream (QuaRot), with an explicit rotation at both ends. Keeps the model's output.

Embeddings, the last norm and the head keep their basis; the hidden states between the ends do not.
"""

import contextlib
import functools

import torch
from torch import Tensor

from qpass.graph.adapter import device_of
from qpass.graph.channels import ChannelAnalysis
from qpass.graph.nodes import Declined
from qpass.graph.program import Program, Turn
from qpass.graph.residual import Stream, norm_calls, stream_into
from qpass.nn.boundary import BUFFER, rotate_input
from qpass.numerics import hadamard
from qpass.numerics.basis import Change
from qpass.passes import folding

_SMALLEST_BLOCK = 16


def rotate_residual(program: Program) -> None:
    if (trace := program.trace) is None:
        return
    analysis = ChannelAnalysis(program, trace)
    norms = norm_calls(trace)
    refusals = []
    while norms:
        try:
            stream = stream_into(norms.pop(), trace, analysis, program.sites)
            _rotate(program, stream)
        except Declined as refusal:
            refusals.append(refusal)
            continue
        norms = [call for call in norms if call.span.start < stream.entry.span.start]
    if not program.boundaries:
        program.notes.append(f"The residual stream is not rotated: {refusals[0] if refusals else 'none was found'}.")


def _rotate(program: Program, stream: Stream) -> None:
    if program.recipe.rotation == "folded":
        rotation = hadamard.regular_rotation(hadamard.block_for(stream.width))
    else:
        rotation = hadamard.full_rotation(stream.width)
    if len(rotation) < _SMALLEST_BLOCK:
        raise Declined(f"no Hadamard block fits a width of {stream.width}")
    with contextlib.ExitStack() as hooks:
        with folding.keeping_function(program):
            _fold(stream, rotation)
            for end, matrix in ((stream.entry, rotation), (stream.exit, rotation.T)):
                hooks.enter_context(rotate_input(end.module, matrix.to(device_of(program.model), copy=True)))
        hooks.pop_all()
    program.boundaries += [stream.entry.name, stream.exit.name]
    readers = {parameter for site, _ in stream.readers for parameter in site.parameters}
    program.turns.append(Turn(readers, len(rotation), True, functools.partial(_turn, stream)))
    program.record(readers, "rotation folded (residual stream)")


def _turn(stream: Stream, rotation: Tensor) -> None:
    _fold(stream, rotation)
    entering, leaving = (end.module.get_buffer(BUFFER) for end in (stream.entry, stream.exit))
    entering.copy_(entering @ rotation.to(entering))
    leaving.copy_(entering.T)


def _fold(stream: Stream, rotation: Tensor) -> None:
    folding.apply({writer.parameter: [Change(rotation, writer.axis, writer.offset)] for writer in stream.writers})
    for site, fold in stream.readers:
        # A gain does not commute with the rotation, so it moves into the weights that read the norm.
        norm, *biases = fold.absorbers
        gain = norm.parameter.detach().float() + norm.offset
        norm.parameter.data = torch.full_like(norm.parameter, 1 - norm.offset)
        for bias in biases:
            folding.apply({bias.parameter: [Change(factor, -1, bias.offset) for factor in (1 / gain, rotation)]})
        for weight in site.weights:
            folding.apply({weight.parameter: [Change(factor, weight.input_axis) for factor in (gain, rotation)]})
