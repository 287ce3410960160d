"""What Dynamo checks before each call, changed while it waits for the backend."""

import torch
from torch import fx
from torch._dynamo.source import AttrSource, ChainedSource, DictGetItemSource, Source
from torch._guards import Guard

_SIGNATURE = "qpass_signature"
# Those about a value's kind. Guards that two inputs are one object stay, since fusion relies on them.
_IMPLIED = (
    *("TENSOR_MATCH", "CONSTANT_MATCH", "NONE_MATCH", "EQUALS_MATCH", "TYPE_MATCH"),
    *("SEQUENCE_LENGTH", "NOT_PRESENT_IN_GENERIC_DICT"),
)
# The attributes of weights and stores that their signatures describe.
_SIGNED = ("start", "outputs", "transposed", "experts", "cast", "_buffers", "_parameters", "form")


def drop_implied_guards() -> None:
    """What a signature describes needs no guards, which would slow a small model's decoding by a tenth.

    Some tools move or cast a whole model behind its modules' backs. So the codes keep theirs, and one store keeps all.
    """
    guards = torch._guards.TracingContext.get().guards_context.dynamo_guards
    sources = (guard.originating_source for guard in guards)
    signed = {source.base.name for source in sources if isinstance(source, AttrSource) and source.member == _SIGNATURE}
    signed.discard(min((name for name in signed if name.endswith("store")), default=""))

    def is_described(source: Source) -> bool:
        if isinstance(source, DictGetItemSource) and source.index == "codes":
            return False
        if isinstance(source, AttrSource) and source.member in _SIGNED and source.base.name in signed:
            return True
        return isinstance(source, ChainedSource) and is_described(source.base)

    def is_implied(guard: Guard) -> bool:
        return guard.create_fn_name() in _IMPLIED and (guard.name in signed or is_described(guard.originating_source))

    guards.inner = type(guards.inner)(guard for guard in guards if not is_implied(guard))


def check_every_guarded_tensor() -> None:
    """Older Dynamo skips the parameters of an unchanged dict, and so misses a cast. A plan would misread them."""
    if torch.__version__ < "2.14":
        torch._dynamo.config.skip_tensor_guards_with_matching_dict_tags = False


def fix_float_settings(graph: fx.Graph) -> None:
    """`dynamic=True` makes inputs of modules' floats, such as a norm's epsilon, and kernels need constants."""
    if torch._dynamo.config.assume_static_by_default:  # Then a float is an input only once it has changed.
        return
    for node in graph.find_nodes(op="call_method", target="item"):
        source, value = getattr(node.args[0], "_dynamo_source", None), node.meta.get("example_value")
        is_setting = source is not None and source.guard_source.is_unspecialized_nn_module()
        if is_setting and isinstance(value, torch.SymFloat) and value.node.has_hint():
            node.replace_all_uses_with(float(value))  # type: ignore[arg-type]  # `float` guards it.
            graph.erase_node(node)
