"""Looks for mistakes that the grader misses, in two minutes: python tests/mistakes.py

It changes one operator, number, name or call at a time in each assigned function, and lists the
changes that still get full marks. Those should all be harmless, or in checks that are not assigned.
The mistakes that it knows by name are in course/_mistakes.py.
"""

import ast
import copy
import sys
import warnings
from pathlib import Path
from types import ModuleType

sys.path.insert(0, str(ROOT := Path(__file__).resolve().parents[1]))

from course.grader.marking import faults_of  # noqa: E402
from course.grader.tasks import TASKS  # noqa: E402

SWAPS = [
    [ast.Add, ast.Sub],
    [ast.Mult, ast.Div, ast.FloorDiv, ast.Mod],
    [ast.Lt, ast.LtE, ast.Gt, ast.GtE],
    [ast.Eq, ast.NotEq],
    [ast.And, ast.Or],
]


def feedback(source, assignment, task):
    exec(source, vars(module := ModuleType(assignment)))
    return " ".join(filter(None, faults_of(module, assignment, task)))


def variants(node, names):
    """Other nodes to put in this one's place."""
    yield from (
        other()
        for kinds in SWAPS
        if type(node) in kinds
        for other in kinds
        if other is not type(node)
    )
    if isinstance(node, ast.Constant) and type(node.value) in (int, float):
        yield from (ast.Constant(node.value + change) for change in (1, -1))
    elif isinstance(node, ast.Name) and node.id in names and isinstance(node.ctx, ast.Load):
        yield from (ast.Name(name, ast.Load()) for name in sorted(names - {node.id}))
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        yield from [node.func.value, *node.args[:1]]
        if other := {"mean": "sum", "sum": "mean", "ceil": "floor"}.get(node.func.attr):
            yield ast.Call(
                ast.Attribute(node.func.value, other, ast.Load()), node.args, node.keywords
            )
    elif isinstance(node, ast.BinOp):
        yield from (node.left, node.right)
    elif isinstance(node, ast.UnaryOp):
        yield node.operand
    elif isinstance(node, ast.Expr | ast.AugAssign | ast.If | ast.Assign):
        yield ast.Pass()


def mutants(function):
    """Change the function in place, one node at a time. Yields the line as it then reads."""
    names = {
        n.id
        for n in ast.walk(function)
        if isinstance(getattr(n, "ctx", 0), ast.Store) and hasattr(n, "id")
    }
    names |= {argument.arg for argument in function.args.args} - {"self"}
    messages = {id(n) for r in ast.walk(function) if isinstance(r, ast.Raise) for n in ast.walk(r)}
    spared = [function.body[0], *function.decorator_list, function.returns]
    for parent in [node for line in function.body[1:] for node in ast.walk(line)] + [function]:
        for field, value in ast.iter_fields(parent) if id(parent) not in messages else ():
            slots = value if isinstance(value, list) else vars(parent)
            for slot in range(len(value)) if isinstance(value, list) else [field]:
                node, before = slots[slot], ast.unparse(function).splitlines()
                for other in variants(node, names) if node not in spared else ():
                    slots[slot] = copy.deepcopy(other)
                    after = ast.unparse(ast.fix_missing_locations(function)).splitlines()
                    old, new = next(
                        pair for pair in zip(before, after, strict=False) if pair[0] != pair[1]
                    )
                    yield f"{old.strip()}\n      -> {new.strip()}"
                slots[slot] = node


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    tried = survived = 0
    for assignment in sys.argv[1:] or TASKS:
        for task in TASKS[assignment]:
            tree = function = ast.parse((ROOT / f"{assignment}.py").read_bytes())
            for name in task.split("."):
                function = next(node for node in function.body if getattr(node, "name", "") == name)
            for change in mutants(function):
                tried += 1
                if not feedback(compile(tree, f"{assignment}.py", "exec"), assignment, task):
                    survived += 1
                    print(f"{task}: {change}", flush=True)
    print(f"{survived} of {tried} changes keep full marks.")
