"""Evaluates the arithmetic of ComfyUI's math nodes. Only the listed operators and functions run, on bounded numbers."""

import ast
import math
import operator
import warnings
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

MAX_EXPRESSION_LENGTH = 200
MAX_MAGNITUDE = 2**64  # the range of a seed
OPERATORS: Mapping[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.USub: operator.neg,
    ast.Invert: lambda value: ~int(value),
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
FUNCTIONS: Mapping[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (min, max, abs, int, float, math.pow, math.sqrt, math.ceil, math.floor, math.log, math.log2)
} | {"round": lambda value, digits=None: round(value) if digits is None else round(float(value), digits)}


def evaluate_expression(expression: str, get_variable: Callable[[str], Any]) -> Any:
    """Return a number or a bool. Raises ValueError if the expression is unsupported or a variable is not a number."""

    def evaluate_node(node: ast.expr) -> Any:
        match node:
            case ast.Constant():
                result = node.value
            case ast.Name():
                result = get_variable(node.id)
            case ast.UnaryOp():
                result = OPERATORS[type(node.op)](evaluate_node(node.operand))
            case ast.BinOp():
                result = OPERATORS[type(node.op)](evaluate_node(node.left), evaluate_node(node.right))
            case ast.Compare():
                pairs = pairwise(map(evaluate_node, (node.left, *node.comparators)))
                result = all(OPERATORS[type(op)](*pair) for op, pair in zip(node.ops, pairs, strict=True))
            case ast.IfExp():
                result = evaluate_node(node.body if evaluate_node(node.test) else node.orelse)
            case ast.Call(func=ast.Name(id=name), keywords=[]):
                result = FUNCTIONS[name](*map(evaluate_node, node.args))
            case _:
                raise ValueError(f"unsupported syntax {type(node).__name__} in expression {expression!r}")
        if not isinstance(result, int | float) or not abs(result) <= MAX_MAGNITUDE:
            raise ValueError(f"an operand of expression {expression!r} is not a number up to {MAX_MAGNITUDE}")
        return result

    if len(expression) > MAX_EXPRESSION_LENGTH:
        raise ValueError(f"the expression has more than {MAX_EXPRESSION_LENGTH} characters")
    try:
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
            tree = ast.parse(expression.strip(), mode="eval")
        return evaluate_node(tree.body)
    except (SyntaxError, KeyError, TypeError, ArithmeticError, RecursionError) as error:
        raise ValueError(f"cannot evaluate expression {expression!r}: {error}") from error
