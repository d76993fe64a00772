"""The architecture: imports point down, and libraries' private names stay in one file."""

import ast
import re
from pathlib import Path

import loratune

ROOT = Path(loratune.__file__).parent
LAYERS = [
    "cli",
    "tuner",
    "doctor",
    "operations",
    "launch",
    "train",
    "report",
    "export",
    "runs",
    "objectives",
    "generate",
    "placement",
    "plan",
    "selfcheck",
    "model",
    "weights",
    "data",
    "kernels",
    "config",
    "system",
    "errors",
]
STRATEGIES = {"single", "ddp", "fsdp", "device_map", "offload"}


def depth(name):
    return len(LAYERS) if name == "__version__" else LAYERS.index(name)


def nodes(path):
    return ast.walk(ast.parse(path.read_text()))


def imports():
    for path in set(ROOT.rglob("*.py")) - {ROOT / "__init__.py", ROOT / "__main__.py"}:
        for node in nodes(path):
            if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "loratune":
                for alias in node.names:
                    yield path.relative_to(ROOT).with_suffix("").parts, f"{node.module}.{alias.name}".split(".")[1:]


def test_imports_point_down():
    assert [(own, other) for own, other in imports() if depth(other[0]) < depth(own[0])] == []


def test_placements_do_not_import_each_other():
    pairs = {(own[1], other[1]) for own, other in imports() if own[0] == other[0] == "placement"}
    assert [pair for pair in pairs if len(set(pair) & STRATEGIES) == 2] == []


def test_kernels_know_nothing_of_transformers():
    assert [
        p.name for p in (ROOT / "kernels").rglob("*.py") if re.search("(from|import) transformers", p.read_text())
    ] == []


def test_strategies_are_named_only_where_they_are_chosen_or_carried_out():
    def names_one(path):
        return any(isinstance(node, ast.Constant) and node.value in STRATEGIES for node in nodes(path))

    assert {path.relative_to(ROOT).parts[0] for path in ROOT.rglob("*.py") if names_one(path)} == {
        *("plan", "placement"),
        "config",  # the values of the `strategy` key
        "system",  # a folder of the cache is called "offload"
    }


def test_private_names_are_used_only_in_internals():
    paths = set(ROOT.rglob("*.py")) - {ROOT / "system" / "internals.py"}
    ours = {"_replace", "_asdict", "_exit"}  # public in the standard library
    used = set()
    for path in paths:
        for node in nodes(path):
            if isinstance(node, ast.FunctionDef):
                ours.add(node.name)
            elif isinstance(node, ast.Attribute):
                is_ours = isinstance(node.value, ast.Name) and node.value.id == "self"
                (ours if is_ours else used).add(node.attr)
            elif isinstance(node, ast.ImportFrom):
                used |= {*node.module.split("."), *(alias.name for alias in node.names)}
            elif isinstance(node, ast.keyword) and node.arg:
                used.add(node.arg)
    assert {name for name in used - ours if re.match("_[a-zA-Z]", name)} == set()
