"""The page's field labels, and their substitution for flags in the workbench's messages."""

import re

FIELD_LABELS = {
    "target": "Column to predict",
    "task": "Classification / Regression",
    "drop": "Columns",
    "use": "Columns",
    "categorical": "Treat as: Categories",
    "text": "Treat as: Free text",
    "sheet": "Sheet",
    "separator": "Separator",
    "encoding": "Encoding",
    "model": "Model",
    "kernel": "kernel",
    "C": "C",
    "gamma": "gamma",
    "degree": "degree",
    "epsilon": "epsilon",
    "l1_ratio": "L1 ratio",
    "hidden": "hidden layers",
    "steps": "steps",
    "learning_rate": "learning rate",
    "tune": "Tune the unset hyperparameters",
    "class_weight": "Balance the classes",
    "scale": "scaling",
    "seed": "seed",
    "random_state": "seed",
    "folds": "Folds",
    "split": "% to train",
    "test": "Supplied test set",
    "test_sheet": "Test sheet",
    "group": "Group column",
    "time": "Time column",
    "shuffle": "Shuffle the rows",
    "keep": "Columns to copy",
}
MODEL_LABELS = {
    "auto": "Automatic",
    "svm": "SVM",
    "linear-svm": "Linear SVM",
    "logistic": "Logistic regression",
    "descent": "Gradient descent",
}
TASK_LABELS = {"classification": "Classification", "regression": "Regression"}
_CHOICE_LABELS = {
    **{f"task {name}": f"Target: {label}" for name, label in TASK_LABELS.items()},
    "class-weight balanced": FIELD_LABELS["class_weight"],
    **{f"model {name}": f"Model: {label}" for name, label in MODEL_LABELS.items()},
}
# The first alternative consumes the user's own quoted text, which must stay as it is.
_FLAG = re.compile(
    r"""(?<!\w)(?P<quote>['"]).*?(?P=quote)(?!\w)"""
    rf"|(?<![\w-])--(?P<flag>{'|'.join(_CHOICE_LABELS)}|[A-Za-z][\w-]*)(?: (?:NAME|COLUMN)\b)?"
    r"|(?<![\w./\\-])(?P<parameter>l1_ratio|learning_rate)(?![\w-]|\.\w)"
)
_PARAMETER_ERROR = re.compile(r"The '(\w+)' parameter of \w+ must be (.*)\. Got (.*) instead\.")
_NUMERIC_CONSTRAINT = re.compile(r"an? (float|int) in the range ([\[(][^\])]*[\])])")
_TRAILING_FLAG_HINT = re.compile(r" \(--[^()]*\)(?=\.$)")


def _replace_flag(match: re.Match[str]) -> str:
    name = match["flag"] or match["parameter"] or ""
    label = _CHOICE_LABELS.get(name) or FIELD_LABELS.get(name.replace("-", "_"))
    return f"“{label}”" if label else match[0]


def _replace_parameter_error(match: re.Match[str]) -> str:
    """Keep only the constraint's numeric alternative, because the fields accept only numbers."""
    name, constraint, value = match.groups()
    if numeric := _NUMERIC_CONSTRAINT.search(constraint):
        noun = "an integer" if numeric[1] == "int" else "a number"
        constraint = f"{noun} in the range {numeric[2]}"
    return f"{FIELD_LABELS.get(name, name)} must be {constraint}, not {value.removesuffix('.0')}."


def translate_message(message: str) -> str:
    return _FLAG.sub(_replace_flag, _PARAMETER_ERROR.sub(_replace_parameter_error, message))


def translate_note(note: str) -> str:
    """Apply `translate_message`, and remove a trailing hint such as "(--target changes it)"."""
    return translate_message(_TRAILING_FLAG_HINT.sub("", note))
