"""The architecture: imports point down, and libraries' private names stay in one file."""

import ast
import re
from pathlib import Path

import torch

import loratune
from loratune import internals

ROOT = Path(loratune.__file__).parent
LAYERS = ["cli", "tuner doctor", "launch", "run", "placement", "plan", "model data", "kernels", "config hardware"]
STRATEGIES = {"single", "ddp", "fsdp", "device_map", "offload"}


def depth(name):
    return next((index for index, layer in enumerate(LAYERS) if name in layer.split()), len(LAYERS))


def imports():
    for path in set(ROOT.rglob("*.py")) - {ROOT / "__init__.py", ROOT / "__main__.py"}:
        for node in ast.walk(ast.parse(path.read_text())):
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
        p.name for p in (ROOT / "kernels").glob("*.py") if re.search("(from|import) transformers", p.read_text())
    ] == []


def test_torchs_private_names_are_where_we_expect(tmp_path):
    ones = torch.ones(32, 8, dtype=torch.int8)
    assert internals.int8_mm(ones, ones.T).unique().tolist() == [8]
    users, view = internals.storage_users(ones), ones[1:]
    assert internals.storage_users(view) == users + 1
    torch.save({"x": ones}, tmp_path / "x.bin")
    offset = internals.checkpoint_offset(torch.load(tmp_path / "x.bin", "meta", weights_only=True)["x"])
    assert (tmp_path / "x.bin").read_bytes()[offset : offset + 256] == b"\1" * 256
    with internals.fake_tensor_mode():
        assert internals.is_fake(torch.ones(1)) and not internals.is_fake(ones)
