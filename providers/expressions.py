"""JMESPath expressions over an event. They are validated when the config is written."""

import re
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

import jmespath
from jmespath.exceptions import JMESPathError
from jmespath.functions import Functions
from jmespath.visitor import TreeInterpreter

from wakeline.providers.json_codec import get_path

ROOTS = ("id", "type", "source", "conversation", "headers", "body")

# AST node types whose first child is evaluated against the event, and the others against its
# result.
_CHAIN_NODE_TYPES = {
    "subexpression",
    "index_expression",
    "projection",
    "value_projection",
    "filter_projection",
    "pipe",
}
_MISPLACED_EXPREF_MESSAGE = "has & outside a function's arguments; write && for and"
# A signature counts as a credential: together with the body, it allows a replay.
_CREDENTIAL = re.compile(
    "auth|cookie|token|secret|passw|credential|signature|hmac|jwt|assertion|oidc"
    "|(?<!idempotency-)(?<!event-)key"
)

type Node = dict[str, Any]


class ExpressionError(ValueError):
    """Evaluating an expression failed for one event."""


# Called with the expression at its start, before each function call, which can take long on a large
# value, and every `_CHECK_INTERVAL_STEPS` steps. It raises to stop the evaluation.
check_budget: ContextVar[Callable[[str], None] | None] = ContextVar("check_budget", default=None)
_CHECK_INTERVAL_STEPS = 100


class _MeteredInterpreter(TreeInterpreter):
    def __init__(self, expression: str) -> None:
        super().__init__()
        self._expression = expression
        self._step_count = 0

    def evaluate(self, event: dict[str, Any]) -> Any:
        self._check_budget()
        return self.visit(_compile_expression(self._expression), event)

    def visit(self, node: Any, *args: Any, **kwargs: Any) -> Any:
        self._step_count += 1
        if not self._step_count % _CHECK_INTERVAL_STEPS or node["type"] == "function_expression":
            self._check_budget()
        return super().visit(node, *args, **kwargs)

    def _check_budget(self) -> None:
        if check := check_budget.get():
            check(self._expression)


@lru_cache(maxsize=4096)
def _get_interpreter(expression: str) -> _MeteredInterpreter:
    return _MeteredInterpreter(expression)


def validate_expression(expression: str) -> str:
    """Return the expression, or raise a ValueError that says how to correct it."""
    try:
        tree = _compile_expression(expression)
    except JMESPathError as error:
        raise ValueError(f"is not valid JMESPath: {error}") from None
    for name in _iter_root_fields(tree):
        if name in ("true", "false", "null"):
            raise ValueError(f"reads {name} as a field; write `{name}` in backticks")
        if name not in ROOTS:
            raise ValueError(
                f"starts from {name!r}, which is none of {', '.join(ROOTS)}; "
                f"write body.{name} for a field, or '{name}' in single quotes for text"
            )
    for node in _iter_nodes(tree):
        _check_function(node)
        _check_header(node)
        if node["type"] != "function_expression" and _contains_expref(_get_children(node)):
            raise ValueError(_MISPLACED_EXPREF_MESSAGE)
    if _contains_expref([tree]):
        raise ValueError(_MISPLACED_EXPREF_MESSAGE)
    return expression


def evaluate_expression(expression: str, event: dict[str, Any]) -> Any:
    if path := _parse_field_path(expression):
        return get_path(event, *path)
    try:
        return _get_interpreter(expression).evaluate(event)
    except ExpressionError:
        raise
    except (JMESPathError, TypeError, ValueError, ArithmeticError) as error:
        # The message from jmespath includes event data, which must not be logged.
        function = getattr(error, "function_name", None)
        cause = f"{function}() got a missing value or a wrong type" if function else "wrong types"
        raise ExpressionError(f"`{expression}` failed on this event: {cause}") from None


def list_root_fields(expression: str) -> set[str]:
    """Return the event fields that `expression` may read: all of ROOTS if it uses `@` or `*`."""
    tree = _compile_expression(expression)
    root = tree
    while root["type"] in _CHAIN_NODE_TYPES:
        root = _get_children(root)[0]
    reads_whole_event = root["type"] != "field" and any(
        node["type"] in ("current", "value_projection") for node in _iter_nodes(tree)
    )
    return set(ROOTS if reads_whole_event else _iter_root_fields(tree))


def evaluate_condition(expression: str, event: dict[str, Any]) -> bool:
    """Return the JMESPath truth value: null, false and empty values are false, and 0 is true."""
    value = evaluate_expression(expression, event)
    return not (value is None or value is False or value in ("", [], {}))


@lru_cache(maxsize=1024)
def is_credential(header: str) -> bool:
    """Return whether `header` may contain a credential, and so is not stored with events."""
    return _CREDENTIAL.search(header) is not None


@lru_cache(maxsize=4096)
def _compile_expression(expression: str) -> Any:
    return jmespath.compile(expression).parsed


@lru_cache(maxsize=4096)
def _parse_field_path(expression: str) -> list[str]:
    """Return the keys of a field-only expression such as `body.data.customer`, or else `[]`."""
    tree = _compile_expression(expression)
    steps = tree["children"] if tree["type"] == "subexpression" else [tree]
    is_field_path = all(step["type"] == "field" for step in steps)
    return [step["value"] for step in steps] if is_field_path else []


def _get_children(node: Node) -> list[Node]:
    return [child for child in node["children"] if isinstance(child, dict)]


def _iter_nodes(node: Node) -> Iterator[Node]:
    yield node
    for child in _get_children(node):
        yield from _iter_nodes(child)


def _iter_root_fields(node: Node) -> Iterator[str]:
    if node["type"] == "field":
        yield node["value"]
    elif node["type"] != "expref":
        children = _get_children(node)
        for child in children[:1] if node["type"] in _CHAIN_NODE_TYPES else children:
            yield from _iter_root_fields(child)


def _contains_expref(nodes: list[Node]) -> bool:
    return any(node["type"] == "expref" for node in nodes)


def _check_function(node: Node) -> None:
    functions = Functions.FUNCTION_TABLE
    if node["type"] == "function_expression" and node["value"] not in functions:
        raise ValueError(
            f"calls {node['value']}(), which is none of {', '.join(sorted(functions))}"
        )


def _check_header(node: Node) -> None:
    if node["type"] == "subexpression":
        parent, header = (str(child.get("value")) for child in node["children"][:2])
        if parent != "headers" or node["children"][1]["type"] != "field":
            return
        if is_credential(header.lower()):
            raise ValueError(
                f"reads the header {header}, which may contain a credential and is never stored; "
                "use a field of the body"
            )
        if not header.islower():
            raise ValueError(f'header names are in lower case; write headers."{header.lower()}"')
