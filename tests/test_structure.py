"""Rules of the source that import-linter cannot express."""

import ast
from graphlib import TopologicalSorter

from tests.support import ROOT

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
