"""A function's statements, without its comments, docstring, annotations and layout.

They are read from the syntax tree, so that every version of Python gives the same.
"""

import ast
import dis
import hashlib
import linecache
from functools import cache
from types import CodeType
from typing import Any

CHOICES = "run.objective", "run.rule"  # of a `match` on these, a job depends on its own case alone
Part = tuple[set[Any], list[Any], str]  # the names that choose it, if any; its nodes; its hash


def nested(code: CodeType) -> list[CodeType]:
    inner = [value for value in code.co_consts if isinstance(value, CodeType)]
    return [code, *(each for value in inner for each in nested(value))]


@cache
def global_names(code: CodeType) -> set[str]:
    steps = (step for part in nested(code) for step in dis.get_instructions(part))
    return {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}


@cache
def definitions(source: str) -> dict[CodeType, Any]:
    """The syntax tree of each function in a file, by what it compiles to."""
    tree, at = ast.parse(source), dict[tuple[int, str], list[ast.AST]]()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            line = [*getattr(node, "decorator_list", ()), node][0].lineno
            at.setdefault((line, getattr(node, "name", "<lambda>")), []).append(node)
    codes = nested(compile(tree, "", "exec"))
    return {c: n[0] for c in codes if len(n := at.get((c.co_firstlineno, c.co_name), [])) == 1}


@cache
def definition(code: CodeType) -> Any:
    """The tree of the code that really runs. If no file says that, its bytecode stands in."""
    linecache.checkcache(code.co_filename)
    try:
        return definitions("".join(linecache.getlines(code.co_filename)))[code]
    except (KeyError, SyntaxError):
        values = [v for c in nested(code) for v in c.co_consts if not isinstance(v, CodeType)]
        text = repr([values, [(c.co_code, c.co_names) for c in nested(code)]])
        names = ", ".join(
            sorted(filter(str.isidentifier, {*global_names(code), *code.co_freevars}))
        )
        return ast.parse(f"lambda: ({text!r}, {names})", mode="eval").body


@cache
def parts(function: Any, count: int | None) -> list[Part]:
    """A function up to its statement number `count`, and apart from that each case of a choice."""
    cases: list[Part] = []

    def part(node: Any, names: set[Any]) -> Part:
        nodes: list[Any] = []
        return names, nodes, hashlib.sha256(repr(text(node, nodes)).encode()).hexdigest()

    def text(item: Any, nodes: list[Any]) -> Any:
        if isinstance(item, list):  # a string by itself is a docstring
            kept = item[:count] if item is function.body else item
            return [text(x, nodes) for x in kept if not is_prose(x)]
        if not isinstance(item, ast.AST):
            return item
        nodes.append(item)
        fields = {name: value for name, value in ast.iter_fields(item) if value not in (None, [])}
        if isinstance(item, ast.Match) and ast.unparse(item.subject) in CHOICES:
            for case in fields.pop("cases"):
                names = {n.value for n in ast.walk(case.pattern) if isinstance(n, ast.Constant)}
                cases.append(part(case, names))
        wanted = sorted(fields.keys() - {"annotation", "returns"})
        return type(item).__name__, [(name, text(fields[name], nodes)) for name in wanted]

    return [part(function, set()), *cases]


def is_prose(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


@cache
def dotted_names(*nodes: Any) -> list[str]:
    """Each name with the attributes that follow it, such as `byol.BYOL`."""

    def spell(node: Any) -> str:
        is_part = isinstance(node, ast.Attribute)
        return f"{spell(node.value)}.{node.attr}" if is_part else getattr(node, "id", "")

    owners = {node.value for node in nodes if isinstance(node, ast.Attribute)}
    return sorted({spell(node) for node in nodes if node not in owners} - {""})
