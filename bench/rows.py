"""Choosing the rows of a table, and what stands in a row that has no figures."""

import argparse
import sys
import traceback
from collections.abc import Collection
from fnmatch import fnmatchcase


def add_only_option(parser: argparse.ArgumentParser, names: Collection[str]) -> None:
    def glob(pattern: str) -> str:
        if not chosen(names, [pattern]):
            raise argparse.ArgumentTypeError("\n  ".join([f"{pattern!r} matches no row. The rows are:", *names]))
        return pattern

    parser.add_argument("--only", nargs="+", type=glob, default=["*"], metavar="GLOB", help="rows: " + "; ".join(names))


def chosen(names: Collection[str], patterns: Collection[str]) -> list[str]:
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]


def positive(text: str) -> int:
    if (count := int(text)) < 1:
        raise ValueError(text)
    return count


def why_missing(error: Exception) -> str:
    """One line for the table. An unexpected error's traceback goes to standard error."""
    if isinstance(error, ModuleNotFoundError):
        return f"not run: {error}"
    traceback.print_exception(error, file=sys.stderr)
    first_line = str(error).strip().partition("\n")[0]
    return f"failed: {type(error).__name__}: {first_line}"
