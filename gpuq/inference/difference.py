"""How far one tensor's values are from another's, in sums that add up over batches."""

from dataclasses import dataclass
from math import inf, isnan, sqrt

import torch


@dataclass(frozen=True)
class Difference:
    """`mean` and `squared_deviation` describe the reference's values."""

    values: int = 0
    mean: float = 0.0
    squared_deviation: float = 0.0
    squared_error: float = 0.0
    largest: float = 0.0
    agreeing: int = 0  # of the `answers`, which are classes or whole numbers
    answers: int = 0
    clipped_values: int = 0
    # Results that could not be compared, as when a detector finds another number of boxes.
    other_shapes: int = 0

    @staticmethod
    def of(errors: torch.Tensor, expected: torch.Tensor) -> "Difference":
        if not errors.numel():
            return Difference()
        expected = expected.nan_to_num(0, 0, 0)
        mean = expected.mean()
        sums = mean, (expected - mean).square_().sum(), errors.square().sum(), errors.abs().max()
        return Difference(errors.numel(), *torch.stack(sums).tolist())

    def __add__(self, other: "Difference") -> "Difference":
        values, shift = self.values + other.values, other.mean - self.mean
        share = other.values / max(values, 1)
        return Difference(
            values,
            self.mean + shift * share,
            # Chan's formula, which keeps a small variance beside a large mean.
            self.squared_deviation + other.squared_deviation + shift**2 * self.values * share,
            self.squared_error + other.squared_error,
            max(self.largest, other.largest),
            self.agreeing + other.agreeing,
            self.answers + other.answers,
            self.clipped_values + other.clipped_values,
            self.other_shapes + other.other_shapes,
        )

    @property
    def error(self) -> float:
        """The root mean square error, as a share of the reference's standard deviation."""
        if self.other_shapes and not self.values:
            return inf
        return self.relative(sqrt(self.squared_error / max(self.values, 1)))

    @property
    def agreement(self) -> float | None:
        """The share of answers that are the same, or None if the values are no answers."""
        return self.agreeing / self.answers if self.answers else None

    @property
    def clipped(self) -> float:
        """The share of the reference's values that lie beyond the layer's 8-bit range."""
        return self.clipped_values / max(self.values, 1)

    def relative(self, error: float) -> float:
        """Values that never vary are measured against their own size."""
        size = sqrt(self.squared_deviation / max(self.values, 1)) or abs(self.mean)
        return error / size if size and not isnan(size) else inf if error else 0.0


def errors_of(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """NaN or an infinity is no error where both have it, and an infinite one elsewhere."""
    errors = actual - expected
    if errors.sum().isfinite():
        return errors
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    return errors.nan_to_num(inf, inf, -inf).masked_fill(same, 0)


def as_float(x: torch.Tensor) -> torch.Tensor:
    x = torch.view_as_real(x) if x.is_complex() else x
    return x.to(torch.float64 if x.itemsize == 8 else torch.float32)
