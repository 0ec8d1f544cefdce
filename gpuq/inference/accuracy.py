"""Top-1 and top-5 accuracy, counted batch by batch."""

from dataclasses import dataclass
from math import sqrt
from typing import NamedTuple

import numpy as np

# The normal distribution's 97.5th percentile, for a 95% interval.
_Z = 1.959964


class Share(NamedTuple):
    hits: int
    total: int

    @property
    def value(self) -> float:
        return self.hits / self.total

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% score interval, which also holds for few inputs and for shares near 0 or 1."""
        middle = self.hits + _Z**2 / 2
        half = _Z * sqrt(self.hits * (1 - self.value) + _Z**2 / 4)
        return max(0.0, (middle - half) / (self.total + _Z**2)), min(
            1.0, (middle + half) / (self.total + _Z**2)
        )

    def __str__(self) -> str:
        low, high = self.interval
        return f"{self.value:.2%} ({low:.1%} to {high:.1%})"


@dataclass(frozen=True)
class Accuracy:
    top_1: Share
    top_5: Share

    @staticmethod
    def of(scores: np.ndarray, labels: np.ndarray) -> "Accuracy":
        """Among equal scores the lower index wins, as in an arg max. A row that holds NaN is wrong."""
        scores, labels = scores.reshape(len(labels), -1), labels[:, None]
        right = np.take_along_axis(scores, labels, 1)
        ahead = (scores > right) | ((scores == right) & (np.arange(scores.shape[1]) < labels))
        ranks = ahead.sum(1)[~np.isnan(scores).any(1)]
        return Accuracy(*(Share(int((ranks < k).sum()), len(labels)) for k in (1, 5)))

    def __add__(self, other: "Accuracy") -> "Accuracy":
        pairs = (self.top_1, other.top_1), (self.top_5, other.top_5)
        return Accuracy(*(Share(a.hits + b.hits, a.total + b.total) for a, b in pairs))
