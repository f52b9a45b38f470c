"""Config files and --key=value override a script's globals, from left to right.

    python train.py config/cpu.py --max_iters=100 --target_layer_ids=[1,8,15]

A script's settings are its lower-case globals above the first function. Each takes values of its annotation's type,
or else of its default's. A config file is plain Python, and its names that start with _ are its own.
"""

import ast
import difflib
import gc
import inspect
import os
import re
import runpy
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType, SimpleNamespace, UnionType
from typing import Any, Literal, Union, get_args, get_origin

try:  # the collector would spend a second walking the objects of torch and transformers, and free none
    gc.disable()
    import transformers.modeling_utils  # noqa: F401

    from common.messages import Refusal, as_a_command, say
finally:
    gc.freeze()
    gc.enable()

FLAG = "the command line"


class Settings(SimpleNamespace):
    _origins: dict[str, str]  # for each setting that was given: FLAG, or the config file
    _base: dict[str, Any]  # the values before any was given

    def but(self, **changes: Any) -> "Settings":
        return Settings(**vars(self) | changes)

    def given(self, *names: str) -> bool:
        """Whether a flag or a config file has set any of these."""
        return any(name in self._origins for name in names)

    def given_along_with(self, name: str, other: str) -> bool:
        """By a flag, or by the same config file."""
        return self._origins.get(name) in (FLAG, self._origins.get(other, FLAG))

    def forget_files_that_set(self, names: Sequence[str]) -> list[str]:
        """Undo all that those config files did, and return them."""
        files = {self._origins.get(name, FLAG) for name in names} - {FLAG}
        vars(self).update({name: self._base[name] for name, origin in self._origins.items() if origin in files})
        return sorted(files)

    def stored(self) -> dict[str, Any]:
        """Those that JSON can hold."""
        plain = bool | int | float | str | list | dict | None
        return {name: value for name, value in vars(self).items() if name[0] != "_" and isinstance(value, plain)}


def run(main: Callable, script: dict, also: str | None = None, base: Callable | None = None, spare: str = "") -> None:
    """Call `main(settings)`. `spare` names the settings that save memory.

    `also` names a script whose settings this one takes too. `base(settings)` can give other defaults to start from.
    """
    with as_a_command(spare or "tree_budget, or use a shorter prompt"):
        scripts = [runpy.run_path(str(Path(__file__).parent / also)), script] if also else [script]
        settings = configure(scripts, sys.argv[1:])
        if saved := base and base(settings):
            settings = configure(scripts, sys.argv[1:], saved)
        script.update({name: value for name, value in vars(settings).items() if name in script})
        main(settings)


def configure(scripts: Sequence[dict], arguments: Sequence[str], base: dict[str, Any] | None = None) -> Settings:
    """The scripts' defaults, then the values in `base`, then the arguments."""
    declared = {name: each for script in scripts for name, each in declarations(script).items()}
    values, origins = {name: default for name, (default, _, _) in declared.items()} | (base or {}), {}
    start = dict(values)
    if "--help" in arguments or "-h" in arguments:
        lines = (f"  {f'--{name}={default!r}':42} {comment}" for name, (default, _, comment) in declared.items())
        print(scripts[-1]["__doc__"], *lines, sep="\n")
        sys.exit()

    def kind_of(name: str, where: str) -> Any:
        if name not in declared:
            [nearest] = difflib.get_close_matches(name, declared, n=1, cutoff=0)
            raise Refusal(f"{where}: there is no setting {name}. Did you mean {nearest}? --help lists them all")
        return declared[name][1]

    for argument in arguments:
        if argument.startswith("-"):
            name, equals, text = argument.lstrip("-").partition("=")
            name = name.replace("-", "_")
            kind = kind_of(name, FLAG)
            if not equals and kind is not bool:
                raise Refusal(f"{argument} needs a value: write --{name}=VALUE")
            values[name], origins[name] = checked(name, parse(text if equals else "True", kind), kind), FLAG
            continue
        for name, value in _read(argument, values).items():
            value = checked(name, value, kind_of(name, argument))
            if origins.get(name) == FLAG and value != values[name] and not base:
                say(f"{argument} overrides --{name} with {value!r}. To keep the flag, put it after that file")
            values[name], origins[name] = value, argument
    return Settings(**values, _origins=origins, _base=start)


def _read(name: str, current: dict[str, Any]) -> dict[str, Any]:
    """What a config file sets. The bundled ones are found from any folder."""
    path = Path(name).expanduser() if Path(name).expanduser().exists() else Path(__file__).parent / name
    if not path.is_file() or path.suffix != ".py":
        raise Refusal(f"there is no config file {name}: give a .py file, or a setting as --key=value")
    try:
        names = assigned(ast.parse(path.read_bytes(), name))
    except (SyntaxError, ValueError) as error:
        raise Refusal(f"{name} is not valid Python: {error}") from error
    values = runpy.run_path(str(path), current)
    changed = {key: value for key, value in values.items() if key in names or value is not current.get(key, ...)}
    return {key: value for key, value in changed.items() if is_setting(key, value)}


# ---------------------------------------------------------------------------------------------------------------------
# Which of a script's globals are settings, and which values each of them takes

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
