"""Parsing of the Predict tab's row form. These tests need NiceGUI, but no browser."""

import numpy as np
import pandas as pd
import pytest

from widemargin import workbench
from widemargin.explorer.row_form import predict_row

DEFAULTS = {"rate": "50", "weight": "10", "start": "12:00:00"}


@pytest.fixture(scope="module", params=[".", ","])
def model(request, tmp_path_factory):
    """A model that predicts `rate`, trained on a file with a decimal point or a decimal comma."""
    rng = np.random.default_rng(0)
    rates = rng.uniform(0, 99, 60).round(1)
    table = pd.DataFrame({"rate": [f"{rate}%".replace(".", request.param) for rate in rates]})
    table["weight"] = [f"{weight} kg" for weight in rng.integers(1, 90, 60)]
    table["start"] = [f"{hour}:30" for hour in rng.integers(10, 23, 60)]
    table["y"] = rates + rng.normal(0, 0.01, 60)
    path = tmp_path_factory.mktemp("typed") / "units.csv"
    table.to_csv(path, index=False, sep=";", decimal=request.param)
    return workbench.train(path, model="linear-svm", C=100, epsilon=0).model


@pytest.mark.parametrize(
    ("text", "expected"), [("0.9", 0.9), ("12.125", 12.125), ("12%", 12), ("0,5", 0.5)]
)
def test_a_plain_number_takes_the_field_unit(model, text, expected):
    result = predict_row(model, DEFAULTS | {"rate": text})
    assert result.table["prediction"][0] == pytest.approx(expected, abs=0.1)
    assert "DataFrame" not in str(result.notes)


@pytest.mark.parametrize(("name", "text"), [("weight", "2000 g"), ("start", "18"), ("rate", "x")])
def test_an_invalid_value_is_reported_under_its_field_label(model, name, text):
    with pytest.raises(ValueError, match=f"^{name}: "):
        predict_row(model, DEFAULTS | {name: text})
