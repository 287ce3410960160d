"""Write an ONNX model whole, or not at all."""

import contextlib
import tempfile
from pathlib import Path

import onnx
import onnx_ir as ir

# A protobuf message ends at 2 GiB. The rest is room for the nodes.
LARGEST_INLINE_BYTES = 2_000_000_000


def save(model: ir.Model, path: Path) -> None:
    tensors = [value.const_value for graph in model.graphs() for value in graph.initializers.values()]
    is_large = sum(tensor.nbytes for tensor in tensors if tensor is not None) > LARGEST_INLINE_BYTES
    data = path.with_name(f"{path.name}.data")
    # Beside the destination, since a rename is atomic only within a file system.
    with tempfile.TemporaryDirectory(prefix=".qpass-", dir=path.parent) as folder:
        staged = Path(folder, path.name)
        ir.save(model, staged, format="protobuf", external_data=data.name if is_large else None)
        onnx.checker.check_model(staged)
        with contextlib.ExitStack() as undo:
            if is_large:
                if data.is_file():
                    earlier = data.replace(Path(folder, f"{data.name}.earlier"))
                    undo.callback(earlier.replace, data)
                Path(folder, data.name).replace(data)
                undo.callback(data.unlink)
            staged.replace(path)
            undo.pop_all()
