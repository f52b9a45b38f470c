"""Builds the wheel: the flat checkout goes inside one package, and its imports are rewritten to say so."""

import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

OURS = "bench|checkpoint|common|configurator|data|ddtree|evaluation|extensions|model|sample|target|tools|train|training"
AS_THEY_ARE = ("config/*.py", "pretrained/*/*", "tools/*.jsonl")
MOVED = {"tools/api.py": "__init__.py", "tools/launcher.py": "__main__.py"}


def packaged(source: str) -> str:
    source = re.sub(rf"^( *)from ({OURS})([. ])", r"\1from nanodflash.\2\3", source, flags=re.MULTILINE)
    source = re.sub(rf'"((?:{OURS})(?:\.\w+)*:[A-Z]\w*)"', r'"nanodflash.\1"', source)  # as in ddtree.METHODS
    return re.sub(rf"^( *)import ({OURS})$", r"\1from nanodflash import \2", source, flags=re.MULTILINE)


class Hook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        if version == "editable":  # the checkout itself is on the path
            build_data["force_include_editable"] = {str(root / old): f"nanodflash/{new}" for old, new in MOVED.items()}
            return
        for path in (path for pattern in AS_THEY_ARE for path in root.glob(pattern)):
            build_data["force_include"][str(path)] = f"nanodflash/{path.relative_to(root).as_posix()}"
        self.scratch = TemporaryDirectory()
        sources = {path for name in OURS.split("|") for path in (*root.glob(f"{name}.py"), *root.glob(f"{name}/*.py"))}
        for number, path in enumerate(sorted(sources - {root / "tools" / "wheel.py"})):
            name, copy = path.relative_to(root).as_posix(), Path(self.scratch.name, f"{number}.py")
            copy.write_text(packaged(path.read_text(encoding="utf-8")), encoding="utf-8")
            build_data["force_include"][str(copy)] = f"nanodflash/{MOVED.get(name, name)}"

    def finalize(self, version: str, *_: Any) -> None:
        if version != "editable":
            self.scratch.cleanup()
