"""For `spectre doctor`: prints what the engine uses and the installed SGLang lacks.

It compares names only. The modules that import SGLang are parsed, not imported, so that one
missing name does not hide the others.
"""

import ast
import json
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from pathlib import Path

import torch

from spectre_runtime.engine.seams import Seam

_ENGINE = Path(__file__).parents[1]


def missing_names() -> list[str]:
    """Dotted paths. A module or class that is gone is listed once, without its members."""
    import_module("sglang.srt")  # if this fails, its error says more than any list
    paths = {f"sglang.srt.{seam}" for seam in Seam}
    paths |= {path for file in _ENGINE.rglob("*.py") for path in _names_used_in(file)}
    return sorted(set(filter(None, map(_first_gap, sorted(paths)))))


def _names_used_in(file: Path) -> Iterator[str]:
    """What the file imports from SGLang, and the attributes that it takes from those."""
    nodes = list(ast.walk(ast.parse(file.read_bytes())))
    imported = {
        alias.asname or alias.name: f"{node.module}.{alias.name}"
        for node in nodes
        if isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] == "sglang"
        for alias in node.names
    }
    yield from imported.values()
    for node in nodes:
        if isinstance(node, ast.Attribute):
            root, *attributes = ast.unparse(node).split(".")
            if root in imported and all(map(str.isidentifier, attributes)):
                yield ".".join([imported[root], *attributes])


def _first_gap(path: str) -> str | None:
    """The shortest start of the dotted path that does not resolve."""
    done, *names = path.split(".")
    found = import_module(done)
    for name in names:
        done += f".{name}"
        if hasattr(found, name):
            found = getattr(found, name)
        elif not hasattr(found, "__path__"):
            return done
        elif failure := _import_failure(done):
            return failure
        else:
            found = import_module(done)
    return None


@cache
def _import_failure(module: str) -> str | None:
    try:
        import_module(module)
    except Exception as error:  # a module may raise anything as it is imported
        if isinstance(error, ModuleNotFoundError) and error.name == module:
            return module
        cause = str(error).partition("\n")[0]
        return f"{module} ({type(error).__name__}: {cause})"
    return None


if __name__ == "__main__":
    report = {"hooks": missing_names(), "torch": torch.__version__}
    print(json.dumps(report | {"cuda": torch.cuda.is_available()}))
