"""Mutation-test the code that decides to accept, to count and to grant.

Each mutant changes one operator, constant, condition or statement, and must make a test fail.
Those that may survive are listed with their reasons in tools/survivors.txt.

    python tools/mutate.py [SOURCE...]
    python tools/mutate.py --list sources|tests
"""

import ast
import copy
import importlib
import importlib.machinery
import os
import signal
import sys
from pathlib import Path

PROTOCOL = ["tests/keymgmt/test_key_protocol.py", "tests/keymgmt/test_transcript.py"]
CARRIERS = ["tests/secoc/test_carriers.py"]
TARGETS = {
    "secoc/pdu.py": ["tests/secoc/test_pdu.py"],
    "secoc/periods.py": ["tests/secoc/test_periods.py"],
    "secoc/single_counter.py": ["tests/secoc/test_single_counter.py"],
    "secoc/static_sync.py": ["tests/secoc/test_static_sync.py"],
    "secoc/verifier.py": ["tests/secoc/test_single_counter.py", "tests/secoc/test_static_sync.py", *CARRIERS],
    "secoc/receivers.py": CARRIERS,
    **{f"keymgmt/{name}.py": PROTOCOL for name in ("protocol", "generations", "keyring", "agent", "service")},
}
PAIRS = [
    (ast.Lt, ast.LtE),
    (ast.Gt, ast.GtE),
    (ast.Eq, ast.NotEq),
    (ast.Is, ast.IsNot),
    (ast.In, ast.NotIn),
    (ast.Add, ast.Sub),
    (ast.LShift, ast.RShift),
    (ast.BitAnd, ast.BitOr),
    (ast.And, ast.Or),
]
SWAPS = dict(PAIRS) | {second: first for first, second in PAIRS}
SECONDS_PER_MUTANT = 15


def replacements(node):
    changed = copy.copy(node)
    if isinstance(node, ast.Compare):
        for at, operator in enumerate(node.ops):
            yield ast.Compare(
                node.left, [*node.ops[:at], SWAPS[type(operator)](), *node.ops[at + 1 :]], node.comparators
            )
    elif isinstance(node, ast.BinOp | ast.BoolOp) and type(node.op) in SWAPS:
        changed.op = SWAPS[type(node.op)]()
        yield changed
    elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        yield node.operand
    elif isinstance(node, ast.Constant) and isinstance(node.value, bool):
        yield ast.Constant(not node.value)
    elif isinstance(node, ast.Constant) and isinstance(node.value, int):
        yield ast.Constant(node.value + 1)
    elif isinstance(node, ast.Name) and node.id in ("min", "max"):
        yield ast.Name("min" if node.id == "max" else "max", ast.Load())
    elif isinstance(node, ast.If):
        changed.test = ast.Constant(False)
        yield changed
    elif isinstance(node, ast.Assign | ast.AugAssign) or (
        isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
    ):
        yield ast.Pass()


def mutants(tree):
    """Changes the tree in place, yields a description, and changes it back."""

    def visit(parent, function):
        for name, value in ast.iter_fields(parent):
            if name in ("annotation", "returns") or isinstance(parent, ast.Assert | ast.JoinedStr):
                continue
            for at, node in enumerate(value if isinstance(value, list) else [value]):
                if not isinstance(node, ast.AST):
                    continue
                put = (
                    (lambda new, v=value, at=at: v.__setitem__(at, new))
                    if isinstance(value, list)
                    else (lambda new, n=name: setattr(parent, n, new))
                )
                for new in replacements(node) if function else ():
                    put(new)
                    before, after = (ast.unparse(each).split("\n")[0][:90] for each in (node, new))
                    yield node.lineno, f"{function}: {before} -> {after}"
                    put(node)
                yield from visit(node, node.name if isinstance(node, ast.FunctionDef) else function)

    return visit(tree, None)


def passes(source, tree):
    """Runs the tests in a child, which has the libraries loaded already."""
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    signal.alarm(SECONDS_PER_MUTANT)
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    code = compile(ast.fix_missing_locations(tree), source, "exec")
    loader = importlib.machinery.SourceFileLoader
    real, path = loader.get_code, str(Path(source).resolve())
    loader.get_code = lambda self, name: code if self.path == path else real(self, name)
    options = ["-x", "-q", "--tb=no", "--assert=plain", "-p", "no:cacheprovider", "-p", "no:xdist"]
    os._exit(sys.modules["pytest"].main([*options, *TARGETS[source]]))


def main(sources):
    for library in (
        "pytest",
        "hypothesis.strategies",
        "isotp",
        "click.testing",
        "rich.console",
        "msgspec",
        "asyncio",
        "ssl",
        "Crypto.Cipher.AES",
        "Crypto.Hash.CMAC",
    ):
        importlib.import_module(library)
    lines = Path(__file__).with_name("survivors.txt").read_text().splitlines()
    explained, total, survivors = {line.strip() for line in lines if line.startswith(" ")}, 0, []
    for source in sources:
        tree = ast.parse(Path(source).read_text())
        if not passes(source, tree):
            sys.exit(f"the tests of {source} fail as it is")
        for line, change in mutants(tree):
            total += 1
            if passes(source, tree):
                survivors.append(f"{source} {change}")
                if survivors[-1] not in explained:
                    print(f"line {line}: {survivors[-1]}", flush=True)
    killed = 100 - 100 * len(survivors) / total
    print(f"{total - len(survivors)} of {total} mutants killed ({killed:.1f}%)")
    return killed < 95 or not set(survivors) <= explained


if __name__ == "__main__":
    if sys.argv[1:2] == ["--list"]:
        print(
            *(
                TARGETS
                if sys.argv[2] == "sources"
                else sorted({t for tests in TARGETS.values() for t in tests})
            )
        )
    else:
        sys.exit(main(sys.argv[1:] or list(TARGETS)))
