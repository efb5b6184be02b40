"""Each mutant changes one operator, constant, condition or statement inside a function."""

import ast
import copy
from functools import partial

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


def mutants(parent, function=None, statement=None):
    """Changes the tree in place, yields the lines that lead there and a name, and changes it back."""
    if isinstance(parent, ast.Assert | ast.JoinedStr):
        return
    for field, value in ast.iter_fields(parent):
        if field in ("annotation", "returns", "defaults", "kw_defaults", "decorator_list"):
            continue
        for at, node in enumerate(value if isinstance(value, list) else [value]):
            if not isinstance(node, ast.AST):
                continue
            put = (
                partial(value.__setitem__, at) if isinstance(value, list) else partial(setattr, parent, field)
            )
            around = node if isinstance(node, ast.stmt) else statement
            for new in replacements(node) if function else ():
                put(new)
                before, after = (ast.unparse(each).split("\n")[0][:90] for each in (node, new))
                last = node.test if isinstance(node, ast.If) else node
                yield range(around.lineno, last.lineno + 1), f"{function}: {before} -> {after}"
                put(node)
            yield from mutants(node, node.name if isinstance(node, ast.FunctionDef) else function, around)
