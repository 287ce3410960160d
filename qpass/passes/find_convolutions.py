"""Choose the convolutions to quantize, and the classifiers that read their codes. The others get a reason.

Needs the traces of the data. Leaves the unsigned layers and each trace's stages.
"""

import math
from collections import defaultdict

from torch import fx, nn

from qpass.graph.capture import Trace
from qpass.graph.nodes import describe, name_of, operand, parameter_of
from qpass.graph.products import routes
from qpass.graph.program import Program, UnsignedLayer, Weight
from qpass.graph.stages import Stage, find_stages, shape_of
from qpass.numerics import int8
from qpass.passes.find_sites import why_no_store

_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")
# Unsigned codes are twice as large as signed ones, and half of a 32-bit sum is kept for the bias.
_WIDEST = int8.MAX_WIDTH // 4

Readers = dict[nn.Parameter, list[fx.Node]]


def find_convolutions(program: Program) -> None:
    readers = _readers(program)
    of_modules = {
        module._parameters.get("weight")
        for module in program.model.modules()
        if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d)
    }
    for parameter in program.names:
        own = readers.get(parameter, [])
        if any(name_of(node).startswith("conv_transpose") for node in own) and parameter.ndim > 2:
            program.float_convolutions[parameter] = "a transposed convolution"
        elif parameter in of_modules or any(_is_product(node, parameter, _CONVOLUTIONS) for node in own):
            if reason := _why_not(parameter, own, _CONVOLUTIONS, program):
                program.float_convolutions[parameter] = reason
            else:
                _adopt(parameter, _groups(own[0]), program)
    if program.unsigned:
        _leave_lone_embeddings(program, readers)
        _adopt_classifiers(program, readers)
        program.stages = _stages(program)


def _readers(program: Program) -> Readers:
    found: Readers = defaultdict(list)
    for trace in _traces(program) or filter(None, [program.trace]):
        for node in trace.attributes.values():
            if (parameter := parameter_of(node)) is not None:
                found[parameter] += node.users
    return found


def _traces(program: Program) -> list[Trace]:
    return list(dict.fromkeys(trace for trace, _ in program.traced_data))


def _is_product(node: fx.Node, weight: nn.Parameter, operators: tuple[str, ...]) -> bool:
    return name_of(node) in operators and parameter_of(operand(node, 1)) is weight


def _groups(node: fx.Node) -> int:
    return operand(node, 6) or 1


def _why_not(weight: nn.Parameter, readers: list[fx.Node], operators: tuple[str, ...], program: Program) -> str | None:
    recipe = program.recipes[weight]
    if weight in program.skipped:
        return program.skipped[weight]
    is_served = recipe.format == "w8a8-static" and not recipe.packs_codes
    if recipe.convolutions is not True:
        needs = "" if is_served else "'w8a8-static' with "
        return f'a convolution, which needs {needs}target="onnx" or Recipe(convolutions=True)'
    if not is_served:
        return "a convolution, which needs 'w8a8-static', with symmetric weights and no groups of inputs"
    if not readers:
        return "no calibration data reached it"
    if other := next((node for node in readers if not _is_product(node, weight, operators)), None):
        return f"also read by {describe(other)}"
    if any(len(shape_of(node)) != weight.ndim for node in readers):
        return "its input has no batch axis"
    if any(operand(node, 2) is not None and not _is_constant(operand(node, 2)) for node in readers):
        return "its bias is computed as the model runs"
    if len(set(map(_groups, readers))) > 1:
        return "called with different numbers of groups"
    return why_no_store(weight, math.prod(weight.shape[1:]), _WIDEST, program)


def _adopt(parameter: nn.Parameter, groups: int, program: Program) -> None:
    weight = Weight(parameter, program.names[parameter])
    program.unsigned[parameter] = UnsignedLayer(weight, program.recipes[parameter], groups)


def _is_constant(node: fx.Node) -> bool:
    return node.op == "get_attr"


def _stages(program: Program) -> dict[Trace, list[Stage]]:
    def layer_of(node: fx.Node) -> UnsignedLayer | None:
        weight = parameter_of(operand(node, 1))
        return None if weight is None else program.unsigned.get(weight)

    return {trace: find_stages(trace.graph, layer_of, _is_constant) for trace in _traces(program)}


def _leave_lone_embeddings(program: Program, readers: Readers) -> None:
    """A transformer's one convolution is a sliver of its work, and its rounding would reach every layer."""
    if not any(name_of(node) == "linear" for nodes in readers.values() for node in nodes):
        return
    joined = set()
    for stages in _stages(program).values():
        makers: dict[fx.Node, UnsignedLayer] = {}
        for stage in stages:
            earlier = [makers[source] for source in stage.sources if source in makers]
            if earlier and stage.layer is not None:
                joined |= {stage.layer, *earlier}
            elif stage.norm is not None or stage.bounds[0] == 0:
                joined.add(stage.layer)
            makers[stage.result] = stage.layer or earlier[0]
    for parameter, layer in list(program.unsigned.items()):
        kernel = list(parameter.shape[2:])
        strides = [list(operand(node, 3) or [1]) for node in readers[parameter]]
        cuts_patches = all(kernel in (stride, stride * len(kernel)) for stride in strides) and math.prod(kernel) > 1
        if cuts_patches and layer not in joined:
            del program.unsigned[parameter]
            program.float_convolutions[parameter] = "a patch embedding that hands no codes on, so it would gain little"


def _adopt_classifiers(program: Program, readers: Readers) -> None:
    results = {stage.result for stages in _stages(program).values() for stage in stages}
    for parameter, nodes in readers.items():
        is_candidate = parameter.ndim == 2 and parameter in program.names
        reads_codes = is_candidate and all(operand(node, 0) in results and not routes(node) for node in nodes)
        if reads_codes and not _why_not(parameter, nodes, ("linear",), program):
            _adopt(parameter, 1, program)
            program.remarks.pop(parameter, None)  # About rotations that it will not have.
