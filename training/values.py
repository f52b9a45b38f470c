"""For configurator.py: which of a script's globals are settings, and which values each of them takes."""

import ast
import inspect
import os
import re
from contextlib import suppress
from pathlib import Path
from types import ModuleType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from target.messages import Refusal

PATHS = ("target", "drafter", "init_from", "out_dir", "data", "eval_data", "prompt_file", "folder", "results", "tokens")


def declarations(script: dict) -> dict[str, tuple[Any, Any, str]]:
    """Each setting's default, type and comment. Python has already run the script, so its source only names them."""
    source, declared = Path(script["__file__"]).read_text(encoding="utf-8-sig"), {}
    for statement in ast.parse(source).body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            break
        if isinstance(statement, ast.Assign | ast.AnnAssign):
            lines = source.split("\n")[statement.lineno - 1 : statement.end_lineno]
            comment = " ".join(line.partition("  # ")[2] for line in lines).strip()
            for name in assigned(statement) & script.keys():
                if name.islower() and is_setting(name, script[name]):
                    kind = Any if script[name] is None else type(script[name])
                    written = isinstance(statement, ast.AnnAssign) and ast.unparse(statement.annotation)
                    declared[name] = script[name], eval(written, script) if written else kind, comment
    return declared


def assigned(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}


def is_setting(name: str, value: Any) -> bool:
    return not (name.startswith("_") or isinstance(value, ModuleType) or callable(value))


def parse(text: str, kind: Any) -> Any:
    """A Python literal where the setting can take it, and else the text as typed, so that a prompt may be 42."""
    literal = {"true": "True", "false": "False"}.get(text, text)
    if "'" not in text and '"' not in text:  # the shell has eaten those of [16,"auto"]
        literal = re.sub(r"(?<![\w.])[a-z]\w*", r"'\g<0>'", literal)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        value = ast.literal_eval(literal)
        if _fits(value, kind) and not isinstance(value, str):
            return value
    return text


def _fits(value: Any, kind: Any) -> bool:
    outer, inner = get_origin(kind) or kind, get_args(kind)
    if outer in (UnionType, Union):
        return any(_fits(value, option) for option in inner)
    if outer is Literal:
        return value in inner
    if outer in (list, tuple):
        items = inner[0] if outer is list and inner else Any
        return isinstance(value, list | tuple) and all(_fits(item, items) for item in value)
    if isinstance(value, bool) or kind is Any:
        return kind in (bool, Any)
    return isinstance(value, outer) or (kind is float and isinstance(value, int) and abs(value) < 1e300)


def checked(name: str, value: Any, kind: Any) -> Any:
    if isinstance(value, str) and inspect.isclass(kind) and issubclass(kind, Path):
        return Path(value).expanduser()
    value = str(value) if isinstance(value, Path) and not _fits(value, kind) else value
    if not _fits(value, kind):
        raise Refusal(f"{name} cannot be {value!r:.80}: give a value of type {inspect.formatannotation(kind)}")
    if name in PATHS and isinstance(value, str):  # the shell leaves a ~ after = alone
        return ",".join(map(os.path.expanduser, value.split(",")))
    if type(value) is int and kind is not Any and _fits(0.5, kind):
        return float(value)
    return list(value) if isinstance(value, tuple) and tuple not in (kind, get_origin(kind)) else value
