"""Builds the wheel: the flat checkout goes inside one package, and its imports are rewritten to say so."""

import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

TOP_FILES = ("bench", "configurator", "ddtree", "model", "sample", "train")
FOLDERS = ("checkpoint", "common", "data", "evaluation", "extensions", "fast", "target", "tools", "training")
COPIED_UNCHANGED = ("config/*.py", "evaluation/*.jsonl", "fast/*.c", "pretrained/*/*", "tools/*.jsonl")
MOVED = {"tools/api.py": "__init__.py", "tools/launcher.py": "__main__.py"}


def packaged(source: str) -> str:
    """The source with every mention of one of our modules moved under `nanodflash`."""
    ours = "|".join(TOP_FILES + FOLDERS)
    rewrites = {
        rf"^( *)from ({ours})([. ])": r"\1from nanodflash.\2\3",  # from data.render import encode
        rf"^( *)import ({ours})$": r"\1from nanodflash import \2",  # import configurator
    }
    for pattern, replacement in rewrites.items():
        source = re.sub(pattern, replacement, source, flags=re.MULTILINE)
    return source


class Hook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        """hatchling's `version` is the kind of wheel: standard or editable."""
        root = Path(self.root)
        if version == "editable":  # the checkout itself is on the path
            build_data["force_include_editable"] = {str(root / old): f"nanodflash/{new}" for old, new in MOVED.items()}
            return

        included = build_data["force_include"]  # a file on disk -> its name in the wheel
        for pattern in COPIED_UNCHANGED:
            for path in root.glob(pattern):
                included[str(path)] = f"nanodflash/{path.relative_to(root).as_posix()}"

        sources = [root / f"{name}.py" for name in TOP_FILES]
        for folder in FOLDERS:
            sources += sorted(root.glob(f"{folder}/*.py"))
        sources.remove(root / "tools" / "wheel.py")
        self.scratch = TemporaryDirectory()
        for number, path in enumerate(sources):
            rewritten = Path(self.scratch.name, f"{number}.py")
            rewritten.write_text(packaged(path.read_text(encoding="utf-8")), encoding="utf-8")
            name = path.relative_to(root).as_posix()
            included[str(rewritten)] = f"nanodflash/{MOVED.get(name, name)}"

    def finalize(self, version: str, *_: Any) -> None:
        if version != "editable":
            self.scratch.cleanup()
