"""Rules of the source that import-linter cannot express."""

import ast
import re
import subprocess
import sys
from collections import Counter
from graphlib import TopologicalSorter

import pytest

from tests.support import ROOT
from tools import write_timings

PACKAGES = ("dbc", "keymgmt", "secoc", "gateway", "secoc_tools")
TREES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text()
    )
    for package in PACKAGES
    for path in (ROOT / package).rglob("*.py")
}


def imports_of(tree):
    """Also those inside functions, and those that only the type checker sees."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in TREES else node.module


def test_no_files_import_each_other():
    graph = {module: set(imports_of(tree)) & TREES.keys() for module, tree in TREES.items()}
    assert len(list(TopologicalSorter(graph).static_order())) == len(TREES)


def test_only_the_verifier_makes_a_verified_payload():
    makers = [
        module
        for module, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("Verified")
    ]
    assert makers == ["secoc.core.verifier"]


def definitions(kind):
    return [
        (module, node) for module, tree in TREES.items() for node in ast.walk(tree) if isinstance(node, kind)
    ]


def test_a_search_for_rekey_finds_every_place_where_a_key_changes():
    assigners = {
        function.name
        for _, function in definitions(ast.FunctionDef)
        for node in ast.walk(function)
        if isinstance(node, ast.Attribute) and node.attr == "keying" and isinstance(node.ctx, ast.Store)
    }
    assert assigners == {"__init__", "rekey"}


def test_no_object_watches_its_attributes():
    assert [module for module, node in definitions(ast.FunctionDef) if node.name == "__setattr__"] == []


def test_a_class_name_has_one_meaning():
    names = Counter(node.name for _, node in definitions(ast.ClassDef) if not node.name.startswith("_"))
    # Programs know `secoc.Message` by that name, as they know `can.Message`.
    assert [name for name, count in names.items() if count > 1] == ["Message"]


def test_the_c_node_has_the_same_timings():
    assert write_timings.header() == write_timings.HEADER.read_text()


@pytest.mark.parametrize("name", ["dbc", "keymgmt"])
def test_a_users_module_with_one_of_our_names_is_named_as_the_cause(tmp_path, name):
    (tmp_path / f"{name}.py").write_text("")
    run = subprocess.run([sys.executable, "-c", "import secoc"], cwd=tmp_path, capture_output=True, text=True)
    assert str(tmp_path / f"{name}.py") in run.stderr.splitlines()[-1]


def test_a_group_that_repeats_possessively_is_atomic():
    """Before Python 3.11.5, and so on Debian 12, any other keeps what a failed repetition has consumed."""
    openings = []
    for text in map(ast.unparse, TREES.values()):
        for repeat in re.finditer(r"\)[*+?]\+", text):
            before = text[: repeat.start() + 1]
            tails = (before[at:] for at in reversed(range(len(before))))
            openings.append(next(tail for tail in tails if tail.count("(") == tail.count(")"))[:3])
    assert set(openings) == {"(?>"}
