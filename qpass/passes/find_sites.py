"""Group the weights into sites by the activation that they read. Needs the traces; leaves sites and float reasons."""

from collections import defaultdict

from scipy.cluster.hierarchy import DisjointSet
from torch import nn

from qpass.graph.capture import Trace
from qpass.graph.grids import input_grid, weight_grid
from qpass.graph.nodes import origin
from qpass.graph.products import Product, WeightUses, routes, weight_uses
from qpass.graph.program import Program, Site, Weight
from qpass.numerics import int8
from qpass.numerics.transform import Transform


def find_sites(program: Program, by_recipe: bool = True) -> None:
    """A store has one format, so with `by_recipe`, layers whose recipes differ are sites of their own."""
    traces = dict.fromkeys(filter(None, [program.trace, *(trace for trace, _ in program.traced_data)]))
    uses = {trace: weight_uses(trace) for trace in traces}
    weights = _choose_weights(program, list(uses.values()))

    readers: dict[object, list[nn.Parameter]] = defaultdict(list)
    for found in uses.values():
        for parameter in filter(weights.__contains__, found):
            for product in found[parameter].products:
                recipe = program.recipes[parameter] if by_recipe else None
                readers[origin(product.input), product.input_axis, parameter.dtype, recipe].append(parameter)
    groups = DisjointSet(map(id, weights))
    for first, *others in readers.values():
        for other in others:
            groups.merge(id(first), id(other))

    members: dict[int, list[Weight]] = defaultdict(list)
    for parameter, weight in weights.items():
        members[groups[id(parameter)]].append(weight)
    program.sites = [_site(group, uses, program) for group in members.values()]


def _site(weights: list[Weight], uses: dict[Trace, dict[nn.Parameter, WeightUses]], program: Program) -> Site:
    products: dict[Trace, list[Product]] = {}
    for trace, found in uses.items():
        if reached := [p for weight in weights for p in found.get(weight.parameter, WeightUses()).products]:
            products[trace] = reached
    first = weights[0]
    width, device = first.parameter.shape[first.input_axis], program.device or first.parameter.device
    recipe = program.recipes[first.parameter]
    grids = weight_grid(recipe), input_grid(recipe, device)
    return Site(weights, products, recipe, Transform.identity(width, device), *grids)


def _choose_weights(program: Program, traced: list[dict[nn.Parameter, WeightUses]]) -> dict[nn.Parameter, Weight]:
    """The weights to quantize, in the order of their first product. The other matrices get a reason."""
    known = _weights_of_torch_layers(program.model)
    by_product = [p.weight for found in traced for p in _in_order(found) if p.weight in program.names]
    weights, program.left_float = {}, {}
    for parameter in dict.fromkeys([*by_product, *program.names]):
        if parameter.ndim < 2 or parameter in program.unsigned:
            continue
        uses = [found[parameter] for found in traced if parameter in found]
        products = [product for use in uses for product in use.products]
        is_looked_up = any(use.is_looked_up for use in uses) or known.get(parameter) == "table"
        weight = Weight(parameter, program.names[parameter], bool(products) and products[0].transposed, is_looked_up)
        if reason := _why_not(weight, uses, products, parameter in known, program):
            program.left_float[parameter] = reason
        else:
            weights[parameter] = weight
    return weights


def _in_order(found: dict[nn.Parameter, WeightUses]) -> list[Product]:
    return sorted((p for uses in found.values() for p in uses.products), key=lambda p: p.node.meta["position"])


def _weights_of_torch_layers(model: nn.Module) -> dict[nn.Parameter, str]:
    """What torch's own layers say about weights that no trace reached: a "matrix", or also a "table" to look up."""
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    return {
        parameter: "table" if parameter in tables else "matrix"
        for module in model.modules()
        if isinstance(module, nn.Linear | nn.MultiheadAttention)
        for name, parameter in module.named_parameters(recurse=False)
        if name.endswith("weight") and parameter.ndim == 2
    }


def _why_not(
    weight: Weight, uses: list[WeightUses], products: list[Product], is_torch_layer: bool, program: Program
) -> str | None:
    parameter = weight.parameter
    if parameter in program.skipped:
        return program.skipped[parameter]
    if not products and not is_torch_layer:
        if weight.is_looked_up:
            return "an embedding table that no output layer shares"
        return program.float_convolutions.get(parameter, "not the weight of a matrix product in any trace")
    if reader := next((use.other_reader for use in uses if use.other_reader), None):
        return f"also read by {reader}"
    if any(product.transposed != weight.transposed for product in products) or (
        weight.transposed and weight.is_looked_up
    ):
        return "read along both of its axes"
    if any(routes(product.node) for product in products):
        return "a router: a small error would pick other experts"
    return why_no_store(parameter, parameter.shape[weight.input_axis], int8.MAX_WIDTH, program)


def why_no_store(parameter: nn.Parameter, width: int, widest: int, program: Program) -> str | None:
    if type(parameter) is not nn.Parameter or not parameter.is_floating_point() or not parameter.numel():
        return "not a plain float tensor"
    if width > widest:
        return f"over {widest} inputs wide, which could overflow a 32-bit sum"
    owner = program.model.get_submodule(program.names[parameter][0].rpartition(".")[0])
    if isinstance(owner, nn.Sequential | nn.ModuleList):
        return "held by a container of layers, which cannot take its store"
    return None
