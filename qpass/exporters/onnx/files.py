"""Write an export's files whole, or not at all."""

import contextlib
import hashlib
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
# In a model's metadata: the files that were written with it, and their digests.
_COMPANIONS = "qpass.companions"


def model_path(given: str | os.PathLike[str]) -> Path:
    path = Path(given)
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The folder {path.parent} does not exist")
    is_folder = (
        path.is_dir() or os.fspath(given).endswith(("/", os.sep)) or not (path.suffix[1:].isalpha() or path.exists())
    )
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


def companions_of(path: Path) -> set[str]:
    """The files that came with the model at `path`, and have not been changed since. Only those may be replaced."""
    with contextlib.suppress(OSError, DecodeError):
        notes = {entry.key: entry.value for entry in onnx.load(path, "protobuf", False).metadata_props}
        digests = json.loads(notes.get(_COMPANIONS, "{}"))
        return {
            file.name for file in path.parent.iterdir() if file.name in digests and digests[file.name] == _digest(file)
        }
    return set()


def spare_other_files(staged: Path, path: Path, replaceable: set[str]) -> list[str]:
    """Unstage each file whose name is taken. Returns those that differ from what is there."""
    taken = [file for file in sorted(staged.iterdir()) if os.path.lexists(path.with_name(file.name))]
    spared = [file.replace(staged.parent / file.name) for file in taken if file.name not in replaceable]
    return [file.name for file in spared if _digest(file) != _digest(path.with_name(file.name))]


def save(model: ir.Model, path: Path) -> None:
    """Whatever lies beside `path` is its companion."""
    if companions := {file.name: _digest(file) for file in sorted(path.parent.iterdir())}:
        model.metadata_props[_COMPANIONS] = json.dumps(companions)
    tensors = [value.const_value for graph in model.graphs() for value in graph.initializers.values()]
    is_large = sum(tensor.nbytes for tensor in tensors if tensor is not None) > LARGEST_INLINE_BYTES
    ir.save(model, path, format="protobuf", external_data=f"{path.name}.data" if is_large else None)


def commit(staged: Path, scratch: Path, path: Path, earlier: set[str]) -> tuple[Path, ...]:
    """Put the staged files in place of the `earlier` model's, the model last. Returns them, the model first."""
    others = [path.with_name(file.name) for file in sorted(staged.iterdir()) if file.name != path.name]
    with contextlib.ExitStack() as undo:
        if not path.parent.is_dir():
            path.parent.mkdir()
            undo.callback(path.parent.rmdir)
        for file in {*map(path.with_name, earlier), *filter(Path.is_file, others)}:
            undo.callback(file.replace(scratch / f"earlier {file.name}").replace, file)
        for file in others:
            undo.callback((staged / file.name).replace(file).replace, staged / file.name)
        (staged / path.name).replace(path)
        undo.pop_all()
    return path, *others


def _digest(path: Path) -> str:
    files = sorted(filter(Path.is_file, (path, *path.rglob("*"))))  # A tokenizer may write a folder.
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()
