"""Evaluates a check: comparisons and arithmetic over `data`, and nothing else of Python."""

import ast
import inspect
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from simpleeval import DEFAULT_OPERATORS, InvalidExpression, SimpleEval

from scale_bema.errors import InputError
from scale_bema.metrics.checks.series import FUNCTIONS, Data, NotANumber, Series, as_number

MAX_LENGTH = 2000
MAX_DEPTH = 100

_CONSTANTS = {"inf": math.inf, "Infinity": math.inf, "nan": math.nan, "NaN": math.nan}
_COMPARISONS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.Eq, ast.NotEq)
_ARITHMETIC = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.USub, ast.UAdd)
_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    **{kind: DEFAULT_OPERATORS[kind] for kind in (*_COMPARISONS, *_ARITHMETIC, ast.Not)},
    ast.Pow: math.pow,  # In floats, so that 9**9**9 overflows at once.
}
_SYNTAX = (
    *_OPERATORS,
    *(ast.BinOp, ast.UnaryOp, ast.Compare, ast.In, ast.NotIn, ast.BoolOp, ast.And, ast.Or),
    *(ast.Call, ast.keyword, ast.Subscript, ast.Name, ast.Constant, ast.Load),
)


@dataclass(frozen=True)
class CheckResult:
    expression: str
    status: Literal["PASS", "FAIL", "ERROR"]
    """ERROR is a mistake in the check, or a tag or step that the file lacks."""
    values: list[float]
    """What was compared, without the plain numbers of the expression."""
    reason: str = ""


def run_check(expression: str, data: Data) -> CheckResult:
    evaluator = _Evaluator(data)
    try:
        passed = evaluator.eval(expression, previously_parsed=_parse(expression))
    except NotANumber as reason:
        return CheckResult(expression, "FAIL", [*evaluator.compared, math.nan], str(reason))
    except ArithmeticError as reason:
        return CheckResult(expression, "FAIL", evaluator.compared, f"It has no value: {reason}.")
    except (InputError, InvalidExpression) as reason:
        return CheckResult(expression, "ERROR", [], str(reason))
    return CheckResult(expression, "PASS" if passed else "FAIL", evaluator.compared)


def _parse(expression: str) -> ast.expr:
    if len(expression) > MAX_LENGTH:
        raise InputError(f"A check has at most {MAX_LENGTH:,} characters.")
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(expression.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise InputError(f"This is not an expression: {getattr(error, 'msg', error)}.") from None
    _refuse_other_syntax(tree, depth=0)
    if not _is_condition(tree):
        raise InputError("A check compares something, as in `... < 0.9`.")
    return tree


def _refuse_other_syntax(node: ast.AST, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise InputError(f"A check is nested at most {MAX_DEPTH} deep.")
    if not isinstance(node, _SYNTAX):
        raise InputError(f"A check cannot use Python's {type(node).__name__}.")
    if isinstance(node, ast.Call):
        _refuse_bad_call(node)
    if isinstance(node, ast.Name) and node.id not in ("data", *_CONSTANTS, *FUNCTIONS):
        raise InputError(
            f'{node.id!r} is unknown. Write data["tag"], and mind the shell\'s quotes.'
        )
    for child in ast.iter_child_nodes(node):
        _refuse_other_syntax(child, depth + 1)


def _refuse_bad_call(call: ast.Call) -> None:
    name = call.func.id if isinstance(call.func, ast.Name) else ""
    if name not in FUNCTIONS:
        raise InputError(f"The functions of a check are {', '.join(FUNCTIONS)}.")
    keywords = {keyword.arg or "**": None for keyword in call.keywords}
    try:
        if len(keywords) < len(call.keywords):
            raise TypeError("an argument is repeated")
        inspect.signature(FUNCTIONS[name]).bind(*call.args, **keywords)
    except TypeError as error:
        raise InputError(f"{name}: {error}.") from None


def _is_condition(node: ast.expr) -> bool:
    """Only comparisons count: in Python, a bare `mean(...)` would be true unless it is 0."""
    if isinstance(node, ast.BoolOp):
        return all(map(_is_condition, node.values))
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        return _is_condition(node.operand)
    if isinstance(node, ast.Call):
        return ast.unparse(node.func) == "all_finite"
    return isinstance(node, ast.Compare)


class _Evaluator(SimpleEval):
    def __init__(self, data: Data) -> None:
        operators = {kind: _on_numbers(function) for kind, function in _OPERATORS.items()}
        super().__init__(operators, dict(FUNCTIONS), {"data": data, **_CONSTANTS})
        self.nodes[ast.BoolOp] = self._eval_all_operands
        self.nodes[ast.Compare] = self._eval_whole_chain
        self.nodes[ast.Subscript] = self._eval_lookup
        self.compared: list[float] = []

    def _eval(self, node: ast.AST) -> Any:
        result = super()._eval(node)
        if isinstance(result, float) and math.isnan(result):
            raise NotANumber(f"`{ast.unparse(node)}` gives NaN.")
        return result

    # Unlike Python's, these two do not short-circuit, so a NaN or a wrong tag is never skipped.
    def _eval_all_operands(self, node: ast.BoolOp) -> bool:
        results = [self._eval(branch) for branch in node.values]
        return all(results) if isinstance(node.op, ast.And) else any(results)

    def _eval_whole_chain(self, node: ast.Compare) -> bool:
        if any(isinstance(op, ast.In | ast.NotIn) for op in node.ops):
            return self._eval_membership(node)
        sides = []
        for side in (node.left, *node.comparators):
            sides.append(as_number(self._eval(side)))
            if any(isinstance(part, ast.Call | ast.Subscript) for part in ast.walk(side)):
                self.compared.append(sides[-1])
        links = zip(node.ops, sides, sides[1:], strict=False)
        return all(self.operators[type(op)](left, right) for op, left, right in links)

    def _eval_membership(self, node: ast.Compare) -> bool:
        key, container = self._eval(node.left), self._eval(node.comparators[0])
        if len(node.ops) > 1 or not isinstance(container, Data | Series):
            raise InputError('`in` is used as in `"20" in data["tag"]` or `"tag" in data`.')
        return (key in container) == isinstance(node.ops[0], ast.In)

    def _eval_lookup(self, node: ast.Subscript) -> Any:
        container = self._eval(node.value)
        if not isinstance(container, Data | Series):
            raise InputError(f"{ast.unparse(node.value)} has no steps to pick from.")
        return container[self._eval(node.slice)]


def _on_numbers(function: Callable[..., Any]) -> Callable[..., Any]:
    def apply(*operands: Any) -> Any:
        for operand in operands:
            as_number(operand)
        try:
            return function(*operands)
        except ValueError as error:  # The root of a negative number.
            raise ArithmeticError(error) from None

    return apply
