"""The two types of target, and how each maps to the values that an estimator learns."""

from dataclasses import dataclass

import numpy as np

from widemargin.core.arrays import Array


@dataclass(frozen=True)
class Classes:
    """A classification target. The estimator represents each class by its index in `labels`."""

    name: str
    labels: tuple[str, ...]
    is_numeric: bool = False
    is_boolean: bool = False

    @property
    def values(self) -> Array:
        """The labels as `Model.predict` returns them, with the type of the target column."""
        if self.is_boolean:
            return np.array([label.casefold() == "true" for label in self.labels])
        if not self.is_numeric:
            return np.array(self.labels, object)
        is_integral = all(label.lstrip("-").isdigit() for label in self.labels)
        return np.array(self.labels).astype(np.int64 if is_integral else np.float64)


@dataclass(frozen=True)
class Quantity:
    """A regression target. The estimator predicts (y - centre) / scale."""

    name: str
    centre: float = 0.0
    scale: float = 1.0
