"""Which parameters the model's own code uses, other than through its layers."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from .._structure import tensors
from .._watch.identify import Stored

_TAKE_ONLY_THE_TYPE = {Tensor.to, Tensor.type_as, Tensor.view_as, Tensor.expand_as}


@dataclass
class Usage:
    """Each has all the names of a parameter.

    Attributes:
        used: By any call.
        read: As floats in inference, so that int8 in their place would change the result.
    """

    used: set[str] = field(default_factory=set)
    read: set[str] = field(default_factory=set)

    def note(
        self, stored: Stored, func: Any, args: Any, result: Any, as_site: bool, matters: bool
    ) -> None:
        """One call on the parameter or a view of it. It `matters` unless only training makes it."""
        name, whole = getattr(func, "__name__", ""), stored.whole
        if name.startswith("new_") or name.endswith("_like"):
            return
        if name == "batch_norm":
            return  # Folding takes its place.
        if func in _TAKE_ONLY_THE_TYPE and args[0] is not whole and args[0]._base is not whole:
            return
        if all(x is whole or x._base is whole for x in tensors(result)):  # A view, or the shape.
            return
        self.used.update(stored.names)
        if matters and not as_site:
            self.read.update(stored.names)
