"""Train a DFlash drafter and decode with DDTree. An install holds this file as nanodflash/__init__.py."""

from importlib.metadata import version

from data import read_conversations
from ddtree import build_tree, generate
from extensions.drop_in import speed_up
from model import Drafter
from target import Target, stream_text

__version__ = version("nanodflash")  # written in pyproject.toml
__all__ = ["Drafter", "Target", "build_tree", "generate", "read_conversations", "speed_up", "stream_text"]
