"""Drop the reshapes that undo one another. For one token, each costs onnxruntime as much as a norm."""

import onnx_ir as ir


def drop_needless_reshapes(graph: ir.Graph) -> None:
    for node in graph:
        result, source = node.outputs[0], node.outputs[0]
        while (step := source.producer()) is not None and _keeps_order(step) and not result.is_graph_output():
            assert step.inputs[0] is not None
            source = step.inputs[0]
            if source.shape is not None and not source.shape.has_unknown_dim() and source.shape == result.shape:
                result.replace_all_uses_with(source)
                break


def _keeps_order(node: ir.Node) -> bool:
    if node.op_type == "Transpose":
        order = list(node.attributes.get_ints("perm", (1, 0)))
        return order == sorted(order)
    if node.op_type == "Slice":  # If the shape stays as it was.
        steps = node.inputs[4] if len(node.inputs) > 4 else None
        known = None if steps is None else ir.convenience.get_const_tensor(steps)
        return steps is None or (known is not None and bool((known.numpy() == 1).all()))
    source = node.inputs[0] and node.inputs[0].producer() if node.op_type == "Reshape" else None
    # See `nodes.kept_from_gemm`.
    return node.op_type == "Reshape" and not (source and source.op_type == "MatMul")
