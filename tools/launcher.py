"""The `nanodflash` command. An install holds this file as nanodflash/__main__.py."""

import runpy
import sys
from pathlib import Path

import tools


def commands() -> dict[str, str]:
    """Each command's module: the three scripts, and every tool that runs as a script."""
    modules = {name: name for name in ("train", "sample", "bench")}
    for path in sorted(Path(tools.__file__).parent.glob("*.py")):
        is_script = b"__main__" in path.read_bytes()
        if is_script and path.stem not in ("api", "launcher", "wheel"):
            modules[path.stem] = f"tools.{path.stem}"
    package = tools.__name__.removesuffix("tools")  # "nanodflash." in a wheel, and nothing in an editable install
    return {command: package + module for command, module in modules.items()}


def main() -> None:
    modules = commands()
    command = sys.argv.pop(1) if len(sys.argv) > 1 else ""
    usage = f"usage: nanodflash {'|'.join(modules)} [config.py] [--key=value ...] [--help]"
    if command in modules:
        runpy.run_module(modules[command], run_name="__main__", alter_sys=True)
    elif command in ("-h", "--help"):
        print(usage)
    else:
        print(usage, file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
