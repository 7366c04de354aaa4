"""The model, from a picture or from arrays to its task's result. It needs only ncnn and numpy."""

from .model import Model
from .results import Box, Label, Mask, Result

__all__ = ["Box", "Label", "Mask", "Model", "Result"]
