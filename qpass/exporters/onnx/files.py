"""Write an export's files whole, or not at all."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

# A protobuf message ends at 2 GiB. The rest is room for the nodes.
LARGEST_INLINE_BYTES = 2_000_000_000
# In a model's metadata: the files that were written with it.
_COMPANIONS = "qpass.companions"


def model_path(given: str | os.PathLike[str]) -> Path:
    path = Path(given)
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The folder {path.parent} does not exist")
    is_folder = path.is_dir() or os.fspath(given).endswith(("/", os.sep)) or not (path.suffix or path.exists())
    return path / "model.onnx" if is_folder else path


@contextlib.contextmanager
def staging(path: Path) -> Iterator[tuple[Path, Path]]:
    """A folder for the new files, and one for scratch. They lie by `path`, as a rename is atomic only on one disk."""
    nearest = path.parent if path.parent.is_dir() else path.parent.parent
    with tempfile.TemporaryDirectory(prefix=".qpass-", dir=nearest) as root:
        folders = Path(root, "new"), Path(root, "scratch")
        for folder in folders:
            folder.mkdir()
        yield folders


def spare_other_files(staged: Path, path: Path) -> list[str]:
    """Unstage each companion whose name is taken by a file that did not come with the model being replaced."""
    taken = {file.name for file in staged.iterdir() if os.path.lexists(path.with_name(file.name))}
    others = sorted(taken - _companions_of(path)) if taken else []
    for name in others:
        (staged / name).replace(staged.parent / name)
    return others


def save(model: ir.Model, path: Path) -> None:
    """Whatever lies beside `path` is its companion."""
    if companions := sorted(file.name for file in path.parent.iterdir()):
        model.metadata_props[_COMPANIONS] = json.dumps(companions)
    tensors = [value.const_value for graph in model.graphs() for value in graph.initializers.values()]
    is_large = sum(tensor.nbytes for tensor in tensors if tensor is not None) > LARGEST_INLINE_BYTES
    ir.save(model, path, format="protobuf", external_data=f"{path.name}.data" if is_large else None)


def commit(staged: Path, scratch: Path, path: Path) -> tuple[Path, ...]:
    """Give the staged files their places, the model last. Returns them, the model first."""
    others = [path.with_name(file.name) for file in sorted(staged.iterdir()) if file.name != path.name]
    with contextlib.ExitStack() as undo:
        if not path.parent.is_dir():
            path.parent.mkdir()
            undo.callback(path.parent.rmdir)
        for file in others:
            if file.is_dir() and not (staged / file.name).is_dir():
                raise IsADirectoryError(f"{file} is a folder, but the export needs that name for a file")
            if os.path.lexists(file):
                undo.callback(file.replace(scratch / f"earlier {file.name}").replace, file)
            undo.callback((staged / file.name).replace(file).replace, staged / file.name)
        (staged / path.name).replace(path)
        undo.pop_all()
    return path, *others


def _companions_of(path: Path) -> set[str]:
    with contextlib.suppress(OSError, DecodeError):
        notes = {entry.key: entry.value for entry in onnx.load(path, "protobuf", False).metadata_props}
        return set(json.loads(notes.get(_COMPANIONS, "[]")))
    return set()
