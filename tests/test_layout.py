"""The package's layers, and the names of its classes."""

import ast
import importlib.util
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = [
    "compat",
    "common",
    "formats",
    "kernels",
    "atlas",
    "ops",
    "nn",
    "optim",
    "models",
    "data",
    "config",
    "runs",
    "inference",
    "compress",
    "callbacks",
    "training",
    "bench",
    "doctor",
    "simulator",
    "cli",
]


def imports(source, package):
    """The full name of everything that a module of `package` imports, anywhere in it."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_every_way_to_import_is_seen():
    source = "import a.b, c\ndef f():\n    from sparsetrain import cli\n    from ..bench import ffn"
    assert set(imports(source, "sparsetrain.ops")) == {
        "a.b",
        "c",
        "sparsetrain.cli",
        "sparsetrain.bench.ffn",
    }


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_up(layer):
    folder, allowed = (
        (ROOT / "sparsetrain" / layer).resolve(),
        {*LAYERS[: LAYERS.index(layer) + 1], "__version__"},
    )
    for path in folder.rglob("*.py"):
        for name in imports(
            path.read_text(), ".".join(["sparsetrain", layer, *path.relative_to(folder).parts[:-1]])
        ):
            library, package, *_ = [*name.split("."), ""]
            assert library != "sparsetrain" or package in allowed, f"{path} imports {name}"
            if name.startswith(("lightning", "deepspeed")) and "callbacks" not in allowed:
                # A library's own module in compat/ may import it, but only inside functions.
                is_its_module = layer == "compat" and path.name == f"{library}_internals.py"
                assert is_its_module, f"{path} imports {name}"
                assert f"\nimport {library}" not in path.read_text()
                assert f"\nfrom {library}" not in path.read_text()


def test_no_two_classes_share_a_name():
    sources = [
        path for name in ("sparsetrain", "callbacks") for path in (ROOT / name).rglob("*.py")
    ]
    nodes = [node for path in sources for node in ast.walk(ast.parse(path.read_text()))]
    names = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert not [name for name, count in names.items() if count > 1]
