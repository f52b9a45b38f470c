"""Config files override a script's globals, and --key=value overrides both.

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
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType, SimpleNamespace, UnionType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin

try:  # the garbage collector would spend a second walking the objects of torch and transformers, and free none
    gc.disable()
    import transformers.modeling_utils  # noqa: F401

    from common.messages import Refusal, as_a_command, say
finally:
    gc.freeze()
    gc.enable()

FLAG = "the command line"  # the origin of a setting that no config file gave


class Settings(SimpleNamespace):
    """A script's settings, as attributes. The script itself is the one list of their names and types."""

    _files: list[str]  # the config files that were given
    _origins: dict[str, str]  # for each setting that was given: FLAG, or the config file
    _without_flags: dict[str, Any]  # the values that the settings would have had with no flag

    def but(self, **changes: Any) -> "Settings":
        """A copy with these changes, as if flags had made them."""
        origins = self._origins | dict.fromkeys(changes, FLAG)
        return Settings(**vars(self) | changes | {"_origins": origins})

    def update(self, changes: dict[str, Any]) -> None:
        vars(self).update(changes)

    def origin(self, name: str) -> str | None:
        """FLAG or the config file that last set the setting, if any did."""
        return self._origins.get(name)

    def given(self, *names: str) -> bool:
        """Whether a flag or a config file has set any of these."""
        return any(name in self._origins for name in names)

    def has_config_file(self) -> bool:
        return bool(self._files)

    def changed_by_flags(self) -> dict[str, Any]:
        """Each setting that a flag has changed, with the value that it had before."""
        flagged = {name: value for name, value in self._without_flags.items() if self.origin(name) == FLAG}
        return {name: value for name, value in flagged.items() if value != getattr(self, name)}

    def refuse_unused(self, unused: Mapping[str, str]) -> None:
        """Refuse a flag that changes one of these settings. Each comes with the reason why nothing would read it."""
        for name in self.changed_by_flags():
            if name in unused:
                raise Refusal(f"--{name} would have no effect, as {unused[name]}: leave it out, or change that")

    def stored(self) -> dict[str, Any]:
        """The settings that JSON can hold."""
        plain = bool | int | float | str | list | tuple | dict | None
        return {name: value for name, value in vars(self).items() if name[0] != "_" and isinstance(value, plain)}


def as_flags(values: Mapping[str, Any]) -> str:
    """As a shell takes them, so a list has no spaces."""
    return " ".join(f"--{name}={value}".replace(", ", ",") for name, value in values.items())


def run(
    main: Callable[[Settings], None],
    script: dict[str, Any],
    also: str | None = None,
    stored: Callable[[Settings], dict[str, Any]] | None = None,
    spare: str = "tree_budget, or use a shorter prompt",
) -> None:
    """Apply the command line to the script's globals, and call `main(settings)`.

    `also` names another script whose settings this one takes too. `stored(settings)` gives the settings of a run
    that resumes. `spare` names the settings to lower when memory runs out.
    """
    with as_a_command(spare):
        scripts = [script]
        if also:
            scripts.insert(0, runpy.run_path(str(Path(__file__).parent / also)))
        settings = configure(scripts, sys.argv[1:])
        resumed = stored(settings) if stored else {}
        if resumed:
            settings = configure(scripts, sys.argv[1:], resumed)
        script.update({name: value for name, value in vars(settings).items() if name in script})
        main(settings)


def configure(scripts: Sequence[dict], arguments: Sequence[str], stored: dict[str, Any] | None = None) -> Settings:
    """The scripts' defaults, then the config files in order, then the `stored` settings of a run, then the flags."""
    declared = {name: each for script in scripts for name, each in declarations(script).items()}
    if "--help" in arguments or "-h" in arguments:
        _print_help(scripts[-1]["__doc__"], declared)
        sys.exit()

    def kind_of(name: str, where: str) -> Any:
        if name not in declared:
            [nearest] = difflib.get_close_matches(name, declared, n=1, cutoff=0)
            raise Refusal(f"{where}: there is no setting {name}. Did you mean {nearest}? --help lists them all")
        return declared[name].kind

    values = {name: each.value for name, each in declared.items()}
    origins: dict[str, str] = {}
    flags: dict[str, Any] = {}
    files = []
    for argument in arguments:
        if argument.startswith("-"):
            name, equals, text = argument.lstrip("-").partition("=")
            name = name.replace("-", "_")
            kind = kind_of(name, FLAG)
            if not equals and kind is not bool:
                raise Refusal(f"{argument} needs a value: write --{name}=VALUE")
            flags[name] = checked(name, parse(text, kind), kind) if equals else True
            continue
        files.append(argument)
        for name, value in _read_config_file(argument, values | flags).items():
            values[name] = checked(name, value, kind_of(name, argument))
            origins[name] = argument

    stored = {name: value for name, value in (stored or {}).items() if name in declared}
    kept = {name: stored[name] for name in origins if name in stored and stored[name] != values[name]}
    kept = {name: value for name, value in kept.items() if name not in flags}
    if kept:
        say(f"The run keeps its own {as_flags(kept)}: only a flag changes a stored setting, and no config file does")
    values |= stored
    origins |= dict.fromkeys(flags, FLAG)
    return Settings(**values | flags, _files=files, _origins=origins, _without_flags=values)


def _print_help(docstring: str, declared: dict[str, "Declaration"]) -> None:
    print(docstring)
    for name, each in declared.items():
        flag = f"--{name}={each.value!r}"
        print(f"  {flag:42} {each.comment}")


def _read_config_file(name: str, current: dict[str, Any]) -> dict[str, Any]:
    """What a config file sets. It can read the `current` values. The bundled files are found from any folder."""
    path = Path(name).expanduser()
    if not path.exists():
        path = Path(__file__).parent / name
    if not path.is_file() or path.suffix != ".py":
        raise Refusal(f"there is no config file {name}: give a .py file, or a setting as --key=value")
    try:
        names = assigned(ast.parse(path.read_bytes(), name))
    except (SyntaxError, ValueError) as error:
        raise Refusal(f"{name} is not valid Python: {error}") from error

    changed = {}
    for key, value in runpy.run_path(str(path), current).items():
        is_inherited = key in current and key not in names and value is current[key]
        if is_setting(key, value) and not is_inherited:
            changed[key] = value
    return changed


# ---------------------------------------------------------------------------------------------------------------------
# Which of a script's globals are settings, and which values each of them takes

PATHS = ("target", "drafter", "init_from", "out_dir", "data", "eval_data", "prompt_file", "folder", "results", "tokens")


class Declaration(NamedTuple):
    value: Any  # the default
    kind: Any  # the type of the values that the setting takes
    comment: str


def declarations(script: dict[str, Any]) -> dict[str, Declaration]:
    """Python has already run the script, so its source gives only the names, annotations and comments."""
    source = Path(script["__file__"]).read_text(encoding="utf-8-sig")
    declared = {}
    for statement in ast.parse(source).body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            break
        if not isinstance(statement, ast.Assign | ast.AnnAssign):
            continue
        lines = source.split("\n")[statement.lineno - 1 : statement.end_lineno]
        comment = " ".join(line.partition("  # ")[2] for line in lines).strip()
        for name in assigned(statement) & script.keys():
            default = script[name]
            if not (name.islower() and is_setting(name, default)):
                continue
            if isinstance(statement, ast.AnnAssign):
                kind = eval(ast.unparse(statement.annotation), script)
            else:
                kind = Any if default is None else type(default)
            declared[name] = Declaration(checked(name, default, kind), kind, comment)
    return declared


def assigned(tree: ast.AST) -> set[str]:
    """The names that this code assigns to."""
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}


def is_setting(name: str, value: Any) -> bool:
    return not (name.startswith("_") or isinstance(value, ModuleType) or callable(value))


def parse(text: str, kind: Any) -> Any:
    """A Python literal where the setting can take one, and else the text as typed, so that a prompt may be 42."""
    literal = {"true": "True", "false": "False"}.get(text, text)
    if "'" not in text and '"' not in text:  # the shell eats the quotes of [16,"auto"], so bare words get them back
        literal = re.sub(r"(?<![\w.])[a-z]\w*", r"'\g<0>'", literal)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        value = ast.literal_eval(literal)
        if _fits(value, kind) and not isinstance(value, str):
            return value
    return text


def _fits(value: Any, kind: Any) -> bool:
    """Whether the value is of this type. An int will do for a float, and a tuple for a list, but no bool for an int."""
    if kind is Any:
        return True
    origin = get_origin(kind) or kind  # list, for list[int]
    arguments = get_args(kind)  # (int,)
    if origin in (UnionType, Union):
        return any(_fits(value, option) for option in arguments)
    if origin is Literal:
        return value in arguments
    if origin in (list, tuple):
        item_kind = arguments[0] if origin is list and arguments else Any
        return isinstance(value, list | tuple) and all(_fits(item, item_kind) for item in value)
    if isinstance(value, bool):
        return kind is bool
    if kind is float and isinstance(value, int):
        return abs(value) < 1e300  # a larger one overflows
    return isinstance(value, origin)


def checked(name: str, value: Any, kind: Any) -> Any:
    """The value, converted to the setting's type. Refuses one of another type."""
    if isinstance(value, str) and inspect.isclass(kind) and issubclass(kind, Path):
        return Path(value).expanduser()
    if isinstance(value, Path) and not _fits(value, kind):
        value = str(value)
    if not _fits(value, kind):
        raise Refusal(f"{name} cannot be {value!r:.80}: give a value of type {inspect.formatannotation(kind)}")
    if name in PATHS and isinstance(value, str):  # the shell leaves a ~ after = alone
        return ",".join(map(os.path.expanduser, value.split(",")))
    takes_floats = kind is not Any and _fits(0.5, kind)
    if type(value) is int and takes_floats:
        return float(value)
    if isinstance(value, tuple) and tuple not in (kind, get_origin(kind)):
        return list(value)
    return value
