"""Writing a file whole or not at all."""

import os
import tempfile
from pathlib import Path


def replace_text(path: str | os.PathLike[str], text: str) -> None:
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {target.parent}")
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        staged = Path(folder, target.name)
        staged.write_text(text, encoding="utf-8")
        staged.replace(target)
