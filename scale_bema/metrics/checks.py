"""`scale-bema metrics check`: tests expressions such as `mean(data["loss"], -5) < 0.5` on a log.

An expression may use comparisons, arithmetic, `data` and the `_FUNCTIONS` at the end of this file,
and nothing else of Python. The functions and their ranges mean what NeMo-RL's do.
"""

import ast
import difflib
import inspect
import json
import math
import statistics
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from simpleeval import DEFAULT_OPERATORS, InvalidExpression, SimpleEval

from scale_bema.errors import InputError
from scale_bema.metrics.log_history import history_of, is_trainer_state
from scale_bema.metrics.sinks import read_all_rows, values_of

MAX_LENGTH = 2000
_MAX_DEPTH = 100
_MAX_BYTES = 2 * 10**9
_FORM = '{"tag": {"step": value}}, which `scale-bema metrics dump` writes'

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
    """The computed values that were compared. Literal numbers are left out."""
    reason: str = ""


class _NotANumber(Exception):
    """Raised when a check reads or computes NaN. The check then fails, whatever the comparison."""


class Series:
    """What `data["tag"]` evaluates to in a check."""

    def __init__(self, tag: str, points: Mapping[int, float]) -> None:
        self.tag = tag
        self._points = dict(sorted(points.items()))

    def __len__(self) -> int:
        return len(self._points)

    def __contains__(self, step: Any) -> bool:
        try:
            return int(str(step)) in self._points
        except ValueError:
            raise InputError(f"{step!r:.40} is not a step number.") from None

    def __getitem__(self, step: Any) -> float:
        try:
            value = self._points[number := int(str(step))]
        except (ValueError, KeyError):
            raise InputError(f"{self.tag!r} has no step {step!r}: {self._extent()}.") from None
        return self._reject_nan({number: value})[0]

    def values(self) -> list[float]:
        if not self._points:
            raise InputError(f"{self.tag!r} has no steps.")
        return self._reject_nan(self._points)

    def between(self, start: Any, end: Any) -> list[float]:
        """`end` is exclusive. An end of 0 is just past the last step, and -1 is the last step."""
        if type(start) is not int or type(end) is not int:
            raise InputError("range_start and range_end are whole step numbers.")
        past_last = max(self._points, default=0) + 1
        first = start + past_last if start < 0 else start
        stop = end + past_last if end <= 0 else end
        chosen = {step: value for step, value in self._points.items() if first <= step < stop}
        if not chosen:
            raise InputError(
                f"{self.tag!r} has no step from {first} to before {stop}: {self._extent()}."
            )
        return self._reject_nan(chosen)

    def _reject_nan(self, points: Mapping[int, float]) -> list[float]:
        for step, value in points.items():
            if math.isnan(value):
                raise _NotANumber(f"{self.tag!r} is NaN at step {step}.")
        return list(points.values())

    def _extent(self) -> str:
        if not self._points:
            return "it is empty"
        return f"it has {len(self):,} from {min(self._points)} to {max(self._points)}"


class Data:
    """What `data` evaluates to in a check: for each tag, a series or a single number."""

    def __init__(self, tags: Mapping[str, Series | float]) -> None:
        self._tags = tags

    def __contains__(self, tag: Any) -> bool:
        return tag in self._tags

    def __getitem__(self, tag: Any) -> Series | float:
        if not isinstance(tag, str):
            raise InputError('A tag is written in quotes: data["train/loss"].')
        if tag in self._tags:
            return self._tags[tag]
        near = difflib.get_close_matches(tag, self._tags, n=3)
        near += [other for other in self._tags if tag.lower() in other.lower()]
        if near:
            hint = f"Did you mean {' or '.join(map(repr, list(dict.fromkeys(near))[:3]))}?"
        else:
            hint = f"The file has {len(self._tags):,}, such as {sorted(self._tags)[:5]}."
        raise InputError(f"There is no tag {tag!r}. {hint}")


def read_data(path: Path) -> Data:
    """Read a dump, a `metrics.jsonl` or a `trainer_state.json`."""
    try:
        if path.is_dir():
            raise InputError(f"{path} is a folder. Give a file of the form {_FORM}.")
        if path.stat().st_size > _MAX_BYTES:
            raise InputError(f"{path} is larger than the limit of {_MAX_BYTES // 10**9} GB.")
        is_jsonl = path.suffix.lower() == ".jsonl"
        tags = _read_lines(path) if is_jsonl else json.loads(path.read_bytes())
    except InputError:  # It is a ValueError too.
        raise
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply. It must have the form {_FORM}.") from None
    except ValueError as error:
        raise InputError(f"{path} is not JSON ({error}). It must have the form {_FORM}.") from None
    if is_trainer_state(tags):
        history, tags = history_of(tags, path), defaultdict(dict)
        for step, values in history:
            for tag, value in values.items():
                tags[tag][step] = value
    if not isinstance(tags, dict):
        raise InputError(f"{path} does not have the form {_FORM}.")
    return Data({tag: _entry(path, tag, entry) for tag, entry in tags.items()})


def run_check(expression: str, data: Data) -> CheckResult:
    evaluator = _Evaluator(data)
    try:
        passed = evaluator.eval(expression, previously_parsed=_parse(expression))
    except _NotANumber as reason:
        return CheckResult(expression, "FAIL", [*evaluator.compared, math.nan], str(reason))
    except ArithmeticError as reason:
        return CheckResult(expression, "FAIL", evaluator.compared, f"It has no value: {reason}.")
    except (InputError, InvalidExpression) as reason:
        return CheckResult(expression, "ERROR", [], str(reason))
    return CheckResult(expression, "PASS" if passed else "FAIL", evaluator.compared)


def _read_lines(path: Path) -> dict[str, dict[int, Any]]:
    tags: dict[str, dict[int, Any]] = defaultdict(dict)
    for row in read_all_rows(path):
        for tag, value in values_of(row).items():
            tags[tag][row["step"]] = value
    if not tags:
        raise InputError(f'{path} has no metrics. Each line is like {{"step": 1, "tag": 0.5}}.')
    return tags


def _entry(path: Path, tag: str, entry: Any) -> Series | float:
    if not isinstance(entry, dict):
        return _number(entry, path, tag)
    points = {}
    for step, value in entry.items():
        try:
            number = int(step)
        except ValueError:
            raise InputError(f"In {path}, {step!r:.40} of {tag!r} is not a step number.") from None
        points[number] = _number(value, path, tag)
    return Series(tag, points)


def _number(value: Any, path: Path, tag: str) -> float:
    if value is None:  # What jq and other strict JSON tools make of NaN.
        return math.nan
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"In {path}, {value!r:.40} of {tag!r} is not a number.") from None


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
    if depth > _MAX_DEPTH:
        raise InputError(f"A check is nested at most {_MAX_DEPTH} deep.")
    if not isinstance(node, _SYNTAX):
        raise InputError(f"A check cannot use Python's {type(node).__name__}.")
    if isinstance(node, ast.Call):
        _refuse_bad_call(node)
    if isinstance(node, ast.Name) and node.id not in ("data", *_CONSTANTS, *_FUNCTIONS):
        raise InputError(
            f'{node.id!r} is unknown. Write data["tag"], and mind the shell\'s quotes.'
        )
    for child in ast.iter_child_nodes(node):
        _refuse_other_syntax(child, depth + 1)


def _refuse_bad_call(call: ast.Call) -> None:
    name = call.func.id if isinstance(call.func, ast.Name) else ""
    if name not in _FUNCTIONS:
        raise InputError(f"The functions of a check are {', '.join(_FUNCTIONS)}.")
    keywords = {keyword.arg or "**": None for keyword in call.keywords}
    try:
        if len(keywords) < len(call.keywords):
            raise TypeError("an argument is repeated")
        inspect.signature(_FUNCTIONS[name]).bind(*call.args, **keywords)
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
    """Fails on any NaN, and notes the values that were compared."""

    def __init__(self, data: Data) -> None:
        operators = {kind: _on_numbers(function) for kind, function in _OPERATORS.items()}
        super().__init__(operators, dict(_FUNCTIONS), {"data": data, **_CONSTANTS})
        self.nodes[ast.BoolOp] = self._eval_all_operands
        self.nodes[ast.Compare] = self._eval_whole_chain
        self.nodes[ast.Subscript] = self._eval_lookup
        self.compared: list[float] = []

    def _eval(self, node: ast.AST) -> Any:
        result = super()._eval(node)
        if isinstance(result, float) and math.isnan(result):
            raise _NotANumber(f"`{ast.unparse(node)}` gives NaN.")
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
            sides.append(_as_number(self._eval(side)))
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
    """Restrict an operator to numbers: on a string, `*` could fill the memory."""

    def apply(*operands: Any) -> Any:
        for operand in operands:
            _as_number(operand)
        try:
            return function(*operands)
        except ValueError as error:  # The root of a negative number.
            raise ArithmeticError(error) from None

    return apply


def _as_number(value: Any) -> float:
    if isinstance(value, Series):
        raise InputError(
            f'{value.tag!r} is a whole series. Pick a step, as in ["20"], or take its min, max, '
            "mean or median."
        )
    if not isinstance(value, int | float):
        raise InputError("A number is needed where the expression has something else.")
    return float(value)


def _mean(series: Any, range_start: int = 1, range_end: int = 0, ignore_top_p: float = 0) -> float:
    """`ignore_top_p` is the share of highest values to leave out, rounded up. One always stays."""
    if not 0 <= _as_number(ignore_top_p) <= 1:
        raise InputError(f"ignore_top_p is a share from 0 to 1, not {ignore_top_p}.")
    values = sorted(_as_series(series).between(range_start, range_end))
    # `statistics.mean` is exact, so `mean(...) == 1e-6` holds for a constant learning rate.
    return statistics.mean(values[: max(1, int(len(values) * (1 - ignore_top_p)))])


def _median(series: Any, range_start: int = 1, range_end: int = 0) -> float:
    return statistics.median(_as_series(series).between(range_start, range_end))


def _ratio_above(series: Any, threshold: float) -> float:
    """The share of values that are at or above `threshold`."""
    values, limit = _as_series(series).values(), _as_number(threshold)
    return sum(value >= limit for value in values) / len(values)


def _all_finite(series: Any) -> bool:
    return all(map(math.isfinite, _as_series(series).values()))


def _as_series(value: Any) -> Series:
    if not isinstance(value, Series):
        raise InputError('A series is needed, such as data["train/loss"].')
    return value


def _series_or_numbers(first: Any, *others: Any) -> list[float]:
    return [_as_number(item) for item in (first, *others)] if others else _as_series(first).values()


_FUNCTIONS: dict[str, Callable[..., float]] = {
    "min": lambda first, *others: min(_series_or_numbers(first, *others)),
    "max": lambda first, *others: max(_series_or_numbers(first, *others)),
    "mean": _mean,
    "median": _median,
    "ratio_above": _ratio_above,
    "all_finite": _all_finite,
    "abs": lambda number: abs(_as_number(number)),
    "len": lambda series: len(_as_series(series)),
}
