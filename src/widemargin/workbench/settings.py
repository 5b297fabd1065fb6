"""The user's options for the columns, the model and the device."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self, get_args

from widemargin.backends.selection import DEVICES, create_backend
from widemargin.core.writing import AnyPath
from widemargin.io.dataset import format_names

Task = Literal["classification", "regression"]
Scaling = Literal["standard", "shared", "none"]
ModelName = Literal["auto", "svm", "linear-svm", "logistic", "descent"]


@dataclass(frozen=True)
class Settings:
    """The options of the workbench's functions, named as the command's flags are.

    Attributes
    ----------
    labels : path or None
        An IDX file's labels file, if it is not found in the same directory.
    sheet : str or None
        The sheet of an Excel file; the largest by default.
    separator, encoding : str or None
        A text file's field separator and character encoding. Both are inferred by default.
    target : str or None
        The column to predict; the last by default.
    task : {'classification', 'regression'} or None
        Inferred from the target by default.
    drop, use : names
        Columns to leave out, and columns to use although they look like identifiers.
    categorical, text : names
        Columns to treat as categories, and as free text, whatever they look like.
    group : str or None
        A column whose equal values keep their rows in one fold. Inferred by default.
    time : str or None
        A column that orders the rows, so that each fold is scored on later rows than it was
        trained on. Inferred by default.
    shuffle : bool
        Whether to use plain random folds, whatever groups or time order the rows have.
    scale : {'standard', 'shared', 'none'} or None
        By default, pixels share one scale and other numbers are standardized.
    model : {'auto', 'svm', 'linear-svm', 'logistic', 'descent'}
        'auto' chooses and tunes among the three that follow it.
    tune : bool
        Whether to tune a named model too.
    class_weight : 'balanced', a mapping from label to weight, or None
        Multiplies the weight of each class's rows in training.
    seed : int
        Fixes the folds and samples.
    device : {'cpu', 'cuda', 'auto'}
        Where the exact models fit and predict.
    cluster : str or None
        The address of a Dask scheduler, whose workers then read and hold the rows.
    parameters : mapping
        Estimator parameters, such as C and gamma. Tuning leaves them as given.
    """

    labels: AnyPath | None = None
    sheet: str | None = None
    target: str | None = None
    task: Task | None = None
    drop: tuple[str, ...] = ()
    use: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    text: tuple[str, ...] = ()
    scale: Scaling | None = None
    model: ModelName = "auto"
    tune: bool = False
    class_weight: str | Mapping[Any, float] | None = None
    seed: int = 0
    device: str = "cpu"
    cluster: str | None = None
    parameters: Mapping[str, Any] = field(default_factory=dict)
    group: str | None = None
    time: str | None = None
    shuffle: bool = False
    separator: str | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        for name, choices in (("task", Task), ("scale", Scaling), ("model", ModelName)):
            if (value := getattr(self, name)) not in (None, *get_args(choices)):
                raise ValueError(
                    f"{name} must be one of {format_names(get_args(choices))}: {value!r}"
                )
        if self.shuffle not in (True, False):
            raise ValueError(f"shuffle must be True or False: {self.shuffle!r}")
        if self.shuffle and (self.group is not None or self.time is not None):
            flag = "--time" if self.group is None else "--group"
            raise ValueError(f"--shuffle makes plain random folds, so it cannot go with {flag}")
        if self.tune and self.model == "descent":
            raise ValueError("--tune applies to svm, linear-svm and logistic, not to descent")
        if self.cluster is not None and self.model == "descent":
            raise ValueError("--cluster trains svm, linear-svm and logistic, not descent")
        check_device(self.device, self.cluster, is_exact=self.model != "descent")

    @property
    def is_tuned(self) -> bool:
        return self.tune or self.model == "auto"

    @property
    def read_options(self) -> dict[str, Any]:
        """The keyword arguments of `widemargin.read` for the training data."""
        group = () if self.group is None else (self.group,)
        # These columns are never used as numbers, so a word among their numbers is no error.
        lenient_columns = (*self.drop, *self.categorical, *self.text, *group)
        options = self.get_test_read_options(self.labels, self.sheet)
        return options | {"lenient_columns": lenient_columns}

    def get_test_read_options(self, labels: AnyPath | None, sheet: str | None) -> dict[str, Any]:
        """Return the reader options for a test file, which has its own `labels` and `sheet`."""
        text_format = {"separator": self.separator, "encoding": self.encoding}
        return text_format | {"labels": labels, "sheet": sheet}

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """Build from keyword arguments. None selects the default; other names are `parameters`."""
        parameters = {name: value for name, value in options.items() if value is not None}
        values = {f.name: parameters.pop(f.name) for f in fields(cls) if f.name in parameters}
        for name in values.keys() & {"drop", "use", "categorical", "text"}:
            values[name] = to_column_names(values[name])
        for name in values.keys() & {"target", "group", "time"}:
            values[name] = str(values[name])
        return cls(**{**values, "parameters": {**values.get("parameters", {}), **parameters}})


def check_device(device: str, cluster: str | None = None, *, is_exact: bool = True) -> None:
    """Reject an unusable `device` before any work starts."""
    if device not in DEVICES:
        raise ValueError(f"device must be one of {format_names(DEVICES)}: {device!r}")
    if device == "cuda" and not is_exact:
        raise ValueError("--device cuda applies to svm, linear-svm and logistic, not to descent")
    if device == "cuda" and cluster is not None:
        raise ValueError(
            "a cluster works on its CPUs; give only one of --device cuda and --cluster"
        )
    if device == "cuda":
        create_backend(device, 1)


def to_column_names(given: str | int | Iterable[str | int] | None) -> tuple[str, ...]:
    """Convert one or several column names or numbers to a tuple of strings."""
    if isinstance(given, Iterable) and not isinstance(given, str):
        return tuple(map(str, given))
    return () if given is None else (str(given),)
