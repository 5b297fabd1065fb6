"""Check that a column has the unit that it had in training."""

from widemargin.io.dataset import Dataset, FileError, Layout

_SYNONYMS = {"USD": "$", "US$": "$", "EUR": "€", "GBP": "£", "INR": "₹", "Rs": "₹", "percent": "%"}


def _normalize_unit(unit: str) -> str:
    unit = unit.removesuffix(".")
    unit = _SYNONYMS.get(unit, unit)
    if len(unit) > 2 and unit[-2].isalpha() and unit[-1] == "s":  # A plural, unlike ms or m/s.
        unit = unit[:-1]
    # Letter case is insignificant, except in mW against MW.
    return unit[0] + unit[1:].lower() if len(unit) == 2 and unit[0] in "mM" else unit.lower()


def describe_unit_conflict(unit: str, training_unit: str) -> str | None:
    """Return an error message if values in `unit` cannot stand for those in `training_unit`."""
    if not unit or _normalize_unit(unit) == _normalize_unit(training_unit):
        return None
    if training_unit:
        return f"the unit is {unit!r}, but in training it was {training_unit!r}; convert the values"
    if unit == "%":
        return (
            "the unit is '%', but in training there was none, so 90% could be 90 or 0.9; "
            "write plain numbers on the scale of the training data"
        )
    return None


def check_units(data: Dataset, like: Layout) -> None:
    """Raise FileError if `data`, which was read without `like`, conflicts with its units."""
    if like.units is None:
        return
    training_units = {name.casefold(): unit for name, unit in like.units}
    numeric_names = {
        name.casefold()
        for name, type in zip(like.names, like.types, strict=True)
        if type == "number"
    }
    for name, unit in data.layout.units or ():
        key = name.casefold()
        problem = describe_unit_conflict(unit, training_units.get(key, ""))
        if problem and key in numeric_names:
            raise FileError(data.path, problem, column=name)
