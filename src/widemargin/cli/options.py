"""The arguments and options that several commands share."""

from collections.abc import Callable
from functools import partial
from inspect import Parameter, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

type OptionGroup = dict[str, Any]  # Typer annotations by parameter name.

DATA_FILE_HELP = (
    "An ARFF, CSV, Excel, Parquet, LIBSVM or IDX file, compressed or not, or a directory of tables."
)
MODEL_FILE_HELP = "A model file from train."
_MODEL_NAMES = ("auto", "svm", "linear-svm", "logistic", "descent")
_METAVARS = {Path: "FILE", int: "N", float: "X", str: "NAME", list[str]: "NAME"}

DataFile = Annotated[Path, Argument(help=DATA_FILE_HELP, metavar="FILE", show_default=False)]
ModelFile = Annotated[Path, Argument(metavar="MODEL", help=MODEL_FILE_HELP)]
JsonFlag = Annotated[bool, Option("--json", help="Print JSON instead of the report.")]
CsvOutput = Annotated[
    Path | None,
    Option("--output", "-o", metavar="OUT", help="Write a CSV file of every row's result."),
]
HtmlOutput = Annotated[
    Path | None,
    Option("--report", metavar="OUT.html", help="Also write an HTML report of metrics and plots."),
]
KeptColumns = Annotated[
    list[str] | None, Option(metavar="COLUMN", help="Copy a column to the output. Repeatable.")
]


def add_options[F: Callable[..., None]](*groups: OptionGroup) -> Callable[[F], F]:
    """Replace a command's `**kwargs` with `groups` in the signature that Typer reads.

    Each option is passed by name, as None if the user omits it.
    """

    def decorate(command: F) -> F:
        parameters = [p for p in signature(command).parameters.values() if p.kind != p.VAR_KEYWORD]
        parameters += [
            Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            for group in groups
            for name, annotation in group.items()
        ]
        command.__signature__ = signature(command).replace(parameters=parameters)  # type: ignore[attr-defined]
        return command

    return decorate


def _define_option(panel: str, value_type: Any, help_text: str, *flags: str, **kwargs: Any) -> Any:
    kwargs.setdefault("metavar", _METAVARS.get(value_type))
    option = Option(*flags, help=help_text, rich_help_panel=panel, show_default=False, **kwargs)
    return Annotated[value_type | None, option]


def _accept(convert: Callable[[str], object], metavar: str, expected: str) -> dict[str, Any]:
    """Return the arguments of an `Option` whose value is parsed by `convert`."""

    def parse(text: str) -> object:
        try:
            return convert(text.strip())
        except ValueError:
            raise BadParameter(f"it must be {expected}, not {text!r}") from None

    return {"parser": parse, "metavar": metavar}


def _accept_one_of(*choices: str) -> dict[str, Any]:
    def convert(text: str) -> str:
        return choices[choices.index(text.lower().replace("_", "-"))]

    return _accept(convert, "NAME", f"one of {', '.join(choices)}")


def _accept_number_or(*choices: str) -> dict[str, Any]:
    def convert(text: str) -> str | float:
        return text.lower() if text.lower() in choices else float(text)

    return _accept(convert, "X", f"a number or {' or '.join(choices)}")


def _parse_class_weight(text: str) -> str | dict[str, float]:
    if text.lower() == "balanced":
        return "balanced"
    # A label may begin with a comparison, as in "<=50K:2".
    pairs = (pair.rsplit("=" if "=" in pair.lstrip("<>=") else ":", 1) for pair in text.split(","))
    return {label.strip(): float(weight) for label, weight in pairs}


def _parse_fraction(text: str) -> float:
    return float(text[:-1]) / 100 if text.endswith("%") else float(text)


def _parse_layer_widths(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.replace(",", " ").split()))


_column_option = partial(_define_option, "Columns")
_scoring_option = partial(_define_option, "Scoring")
_model_option = partial(_define_option, "Model")
_hyperparameter_option = partial(_define_option, "Parameters")
_descent_option = partial(_define_option, "Parameters of --model descent")
_file_option = partial(_define_option, "File")
_hardware_option = partial(_define_option, "Hardware")

TARGET: OptionGroup = {
    "target": _column_option(str, "The column to predict. By default, the last."),
    "task": _column_option(
        str, "classification or regression.", **_accept_one_of("classification", "regression")
    ),
}
IGNORED_TARGET: OptionGroup = {"target": _column_option(str, "A label column to ignore.")}
LABELS: OptionGroup = {"labels": _file_option(Path, "An IDX file's labels, if not beside it.")}
SHEET: OptionGroup = {"sheet": _file_option(str, "An Excel file's sheet. By default, the largest.")}
TEXT_FORMAT: OptionGroup = {
    "separator": _file_option(
        str, "A text file's separator, such as ';' or tab. By default, inferred.", metavar="CHAR"
    ),
    "encoding": _file_option(str, "A text file's encoding, such as cp1250. By default, inferred."),
}
FOLDS: OptionGroup = {
    "group": _scoring_option(str, "Keep rows with equal values in one fold.", metavar="COLUMN"),
    "time": _scoring_option(str, "Train on earlier rows and test on later ones.", metavar="COLUMN"),
    "shuffle": _scoring_option(bool, "Use random folds, ignoring groups and time.", "--shuffle"),
}
COLUMNS: OptionGroup = {
    "drop": _column_option(list[str], "Exclude a column. Repeatable."),
    "use": _column_option(list[str], "Use a column that looks like an identifier or a leak."),
    "categorical": _column_option(list[str], "Treat a column as categorical."),
    "text": _column_option(list[str], "Treat a column as free text."),
    "scale": _column_option(
        str,
        "standard, shared (as for pixels) or none.",
        **_accept_one_of("standard", "shared", "none"),
    ),
}
SEED: OptionGroup = {
    "seed": _model_option(int, "Seeds the folds and samples. By default, 0.", min=0, max=2**32 - 1)
}
DEVICE: OptionGroup = {
    "device": _hardware_option(
        str,
        "cpu, cuda, or auto for a GPU if there is one. By default, cpu.",
        **_accept_one_of("cpu", "cuda", "auto"),
    )
}
CLUSTER: OptionGroup = {
    "cluster": _hardware_option(
        str, "A Dask scheduler, whose workers then read and hold the rows.", metavar="ADDRESS"
    )
}
SCORING: OptionGroup = {
    "test": _scoring_option(Path, "Score on this file or directory."),
    "folds": _scoring_option(int, "The number of cross-validation folds. By default, 10."),
    "split": _scoring_option(
        float,
        "Train on this fraction of the rows, and test on the rest.",
        **_accept(_parse_fraction, "X", "like 0.66 or 66%"),
    ),
    "test_labels": _scoring_option(Path, "An IDX test file's labels, if not beside it."),
    "test_sheet": _scoring_option(str, "An Excel test file's sheet."),
}
MODEL: OptionGroup = {
    "model": _model_option(
        str, f"{', '.join(_MODEL_NAMES)}. By default, auto.", **_accept_one_of(*_MODEL_NAMES)
    )
}
MODELS: OptionGroup = {
    "models": _model_option(
        list[str], "A model to include. Repeatable.", "--model", **_accept_one_of(*_MODEL_NAMES)
    )
}
GAMMA: OptionGroup = {
    "gamma": _hyperparameter_option(
        str, "The kernel coefficient.", **_accept_number_or("scale", "auto")
    )
}
PARAMETERS: OptionGroup = {
    "tune": _model_option(bool, "Tune a named model's hyperparameters, as auto does.", "--tune"),
    "class_weight": _model_option(
        str,
        "balanced, or a list such as yes=5,no=1.",
        **_accept(_parse_class_weight, "LIST", "balanced, or like yes=5,no=1"),
    ),
    "C": _hyperparameter_option(
        float, "Inverse regularization strength: higher fits more closely.", "--C", "-C", "--c"
    ),
    "kernel": _hyperparameter_option(
        str,
        "rbf, laplacian, linear, poly or sigmoid.",
        **_accept_one_of("rbf", "laplacian", "linear", "poly", "sigmoid"),
    ),
    **GAMMA,
    "degree": _hyperparameter_option(int, "The degree of the poly kernel."),
    "coef0": _hyperparameter_option(float, "The constant term of the poly and sigmoid kernels."),
    "epsilon": _hyperparameter_option(
        float, "The largest error without loss, in standard deviations of the target."
    ),
    "loss": _hyperparameter_option(
        str,
        "For linear-svm and descent, such as hinge.",
        **_accept(lambda text: text.lower().replace("-", "_"), "NAME", "a name"),
    ),
    "penalty": _hyperparameter_option(
        str, "l1, l2 or elasticnet.", **_accept_one_of("l1", "l2", "elasticnet")
    ),
    "l1_ratio": _hyperparameter_option(float, "The L1 fraction of a logistic model's penalty."),
    "tol": _hyperparameter_option(float, "The convergence tolerance."),
    "max_time": _hyperparameter_option(float, "The time limit for each fit, in seconds."),
    "n_jobs": _hardware_option(int, "The number of cores to use. By default, all."),
    "hidden": _descent_option(
        str, "Hidden layer widths.", **_accept(_parse_layer_widths, "LIST", "like 256 or 64,32")
    ),
    "optimizer": _descent_option(
        str, "sgd, momentum or adam.", **_accept_one_of("sgd", "momentum", "adam")
    ),
    "learning_rate": _descent_option(str, "The step size.", **_accept_number_or("auto")),
    "batch_size": _descent_option(int, "The number of rows in each step."),
    "steps": _descent_option(int, "The number of steps."),
    "alpha": _descent_option(float, "The strength of the L2 penalty."),
}
