"""The masks of a detector's likeliest candidates, as a part that the search weighs."""

import numpy as np

from .._ncnn.graph import Array
from .decoders import Candidates, Layout, Size, as_rows, within_boxes
from .task import Outputs

_LIKELIEST = 32


class LikelyMasks:
    """Where the float model's masks count: each by its score, and each pixel against its box."""

    def __init__(self, layout: Layout, outputs: Outputs, size: Size) -> None:
        assert layout.prototypes
        self._layout, self._prototypes, self._outputs = layout, layout.prototypes, outputs
        self._found = found = layout.candidates(outputs, size)
        scores = found.scores.max(1, initial=0)
        self._rows = rows = np.argsort(scores, kind="stable")[-_LIKELIEST:]
        inside = within_boxes(found.boxes[rows], outputs[self._prototypes].shape[-2:], size)
        inside = inside.reshape(len(rows), -1)
        self._weights = inside * (scores[rows] / np.sqrt(np.maximum(inside.sum(1), 1)))[:, None]

    def energies(self, actual: Outputs, found: Candidates) -> tuple[float, float]:
        """The signal and the noise in their probabilities. `found` is decoded from `actual`."""
        a, b = self._probabilities(self._outputs, self._found), self._probabilities(actual, found)
        return float(np.square(self._weights * a).sum()), float(
            np.square(self._weights * (b - a)).sum()
        )

    def add_gradients(
        self, gradients: dict[str, Array], factor: float, random: np.random.Generator
    ) -> None:
        """Add those of a random projection of what `energies` compares, by output."""
        layout, masks = self._layout, self._probabilities(self._outputs, self._found)
        pulls = factor * random.choice([-1, 1], masks.shape) * self._weights * masks * (1 - masks)
        by_prototype = self._found.extras[self._rows].T @ pulls
        gradients[self._prototypes] += by_prototype.reshape(gradients[self._prototypes].shape)
        rows = as_rows(gradients[layout.scores], layout.candidates_last)
        rows[self._rows, layout.start + layout.classes :] += pulls @ self._planes(self._outputs).T

    def _planes(self, outputs: Outputs) -> Array:
        return outputs[self._prototypes].reshape(outputs[self._prototypes].shape[-3], -1)

    def _probabilities(self, outputs: Outputs, found: Candidates) -> Array:
        logits = found.extras[self._rows] @ self._planes(outputs)
        return np.exp(-np.logaddexp(0, -logits))  # type: ignore[no-any-return]
