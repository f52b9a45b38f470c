"""The frozen Hugging Face model: hidden states for training, and the tree pass for decoding."""

from target.target import Target

__all__ = ["Target"]
