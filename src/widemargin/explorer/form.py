"""The Train tab's model and test settings, and their conversion to workbench options."""

import re
from dataclasses import dataclass, field
from typing import Any

from widemargin.explorer.messages import FIELD_LABELS
from widemargin.explorer.table import UserFile
from widemargin.workbench.estimators import get_exact_model_names

KERNELS = ("rbf", "laplacian", "linear", "poly", "sigmoid")
NUMBER_PATTERN = re.compile(r"\s*[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?\s*")
_CHOICE_PARAMETERS = ("kernel", "hidden")
_INTEGER_MINIMUMS = {"degree": 0, "steps": 1, "folds": 2, "seed": 0}
_MAX_INTEGER = 2**31 - 1


def get_parameter_names(model: str, kernel: str, has_classes: bool) -> list[str]:
    """Return the hyperparameters that apply to `model`."""
    kernel_names = {"linear": [], "poly": ["gamma", "degree"]}.get(kernel, ["gamma"])
    regression_names = [] if has_classes else ["epsilon"]
    return {
        "auto": [],
        "svm": ["kernel", "C", *kernel_names, *regression_names],
        "linear-svm": ["C", *regression_names],
        "logistic": ["C", "l1_ratio"],
        "descent": ["hidden", "steps", "learning_rate"],
    }[model]


def get_model_names(has_classes: bool) -> list[str]:
    return ["auto", *get_exact_model_names(has_classes), "descent"]


def _parse_number(name: str, text: str) -> float | int | None:
    """Parse the field of option `name`, or return None if `text` is blank."""
    if not text.strip():
        return None
    label, minimum = FIELD_LABELS[name], _INTEGER_MINIMUMS.get(name)
    value = float(text) if NUMBER_PATTERN.fullmatch(text) else None
    if minimum is None:
        if value is None:
            raise ValueError(f"{label} must be a number such as 0.5, not {text!r}.")
        return value
    if value is None or not minimum <= value <= _MAX_INTEGER or not value.is_integer():
        limits = f"from {minimum} to {_MAX_INTEGER}"
        raise ValueError(f"{label} must be an integer {limits}, not {text!r}.")
    return int(value)


@dataclass
class TrainForm:
    """The fields' values. Numbers stay text, because an HTML number field drops a comma."""

    model: str = "auto"
    parameters: dict[str, Any] = field(default_factory=dict)
    tune: bool = False
    is_balanced: bool = False
    scale: str = ""
    seed: str = "0"
    mode: str = "folds"
    folds: str = "10"
    split: str = "66"
    test_path: str = ""
    test_upload: UserFile | None = None
    test_sheets: dict[UserFile, str | None] = field(default_factory=dict)

    @property
    def can_tune(self) -> bool:
        return self.model not in ("auto", "descent")

    @property
    def test_file(self) -> UserFile | None:
        """The file in the path field, even if it was not submitted, or else the last upload."""
        return UserFile.parse(self.test_path) or self.test_upload

    def get_model_options(self, has_classes: bool) -> dict[str, Any]:
        names = get_parameter_names(self.model, self.parameters.get("kernel", ""), has_classes)
        options = {
            "model": self.model,
            **{name: self._parse_parameter(name) for name in names},
            "tune": self.tune and self.can_tune,
            "class_weight": "balanced" if self.is_balanced and has_classes else None,
            "scale": self.scale or None,
            "seed": _parse_number("seed", self.seed) or None,
        }
        return {name: value for name, value in options.items() if value is not None}

    def _parse_parameter(self, name: str) -> Any:
        value = self.parameters.get(name, "")
        return (value or None) if name in _CHOICE_PARAMETERS else _parse_number(name, value)

    def get_test_options(self) -> dict[str, Any]:
        if self.mode == "test":
            if (file := self.test_file) is None:
                raise ValueError("Choose the test file first.")
            return {"test": file, "test_sheet": self.test_sheets.get(file)}
        if (value := _parse_number(self.mode, getattr(self, self.mode))) is None:
            raise ValueError(f"{FIELD_LABELS[self.mode]} is empty; enter a number.")
        if self.mode == "folds":
            return {"folds": value}
        if not 0 < value < 100:
            raise ValueError(f"{FIELD_LABELS['split']} must be between 0 and 100, not {value:g}.")
        return {"split": round(value / 100, 12)}
