"""The `nanodflash` command. A wheel holds this file as nanodflash/__main__.py, beside a copy of the checkout."""

import importlib
import pkgutil
import runpy
import sys
from pathlib import Path


def main() -> None:
    if not sys.flags.safe_path:
        del sys.path[0]  # under -m this is the working folder, whose own model.py or data/ must not be imported
    sys.path.insert(0, str(Path(__file__).parent))
    tools = [tool.name for tool in pkgutil.iter_modules(importlib.import_module("tools").__path__)]
    commands = {name: name for name in ("train", "sample", "bench")} | {name: f"tools.{name}" for name in tools}
    command = sys.argv.pop(1) if len(sys.argv) > 1 else ""
    if command in commands:
        runpy.run_module(commands[command], run_name="__main__", alter_sys=True)
        return
    asked = command in ("-h", "--help")
    usage = f"usage: nanodflash {'|'.join(commands)} [config.py] [--key=value ...] [--help]"
    print(usage, file=sys.stdout if asked else sys.stderr)
    sys.exit(0 if asked else 2)


if __name__ == "__main__":
    main()
