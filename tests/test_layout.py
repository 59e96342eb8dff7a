"""Rules of the layout that import-linter and ruff cannot state."""

import ast
import subprocess
import sys
from collections import defaultdict
from importlib import import_module

from tests.support.servers import ROOT

PUBLIC = ("kvgraft", "kvgraft.types", "kvgraft_worker", "kvgraft_worker.library")
SOURCE_FOLDERS = ("cli", "client", "migrations", "registry", "worker")
# The docs show both classes, so a new name for either would break programs.
PUBLIC_TWINS = {
    "Slot": ["worker/kvgraft_worker/base/engine.py", "worker/kvgraft_worker/library/matching/alignment.py"]
}


def taken_from_the_sdk(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module in PUBLIC:
            yield from ((node.module, name.name) for name in node.names)
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) in PUBLIC:
            yield ast.unparse(node.value), node.attr


def test_the_commands_take_only_exported_names():
    used = {pair for path in (ROOT / "cli").rglob("*.py") for pair in taken_from_the_sdk(path.read_text())}
    unexported = {(module, name) for module, name in used if name not in import_module(module).__all__}
    assert len(used) > 20 and unexported == {("kvgraft_worker", "bench")}


def test_no_two_classes_share_a_name():
    files_by_class = defaultdict(list)
    for path in sorted(path for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("*.py")):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                files_by_class[node.name].append(path.relative_to(ROOT).as_posix())
    assert {name: files for name, files in files_by_class.items() if len(files) > 1} == PUBLIC_TWINS


def test_ls_imports_nothing_heavy_that_it_does_not_use(registry):
    code = "import sys; from kvgraft_cli import main; main.run(['ls']); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    loaded = set(done.stdout.split())
    assert "sqlalchemy" in loaded
    assert not loaded & {
        "alembic",
        "authlib",
        "babel",
        "boto3",
        "chardet",
        "grpc",
        "httpx2",
        "kvgraft_worker",
        "numpy",
        "rich.progress",
        "torch",
    }


def test_the_example_engine_imports_only_the_public_names():
    trees = [ast.parse(path.read_text()) for path in (ROOT / "examples/numpy_engine").glob("*.py")]
    modules = {node.module for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    assert {module for module in modules if module.startswith("kvgraft")} == {"kvgraft_worker.engine_api"}
