"""Fitted encoders, each of which converts some columns to a block of numeric features.

`parse` extracts the cells from a Dataset and is stateless, so one call serves every fold. `fit`
learns from the training rows' cells, and `encode` returns the features. Encoders hold only plain
data, because their fields are stored in the model file.
"""

from widemargin.workbench.preprocessing.encoders.categories import Categories
from widemargin.workbench.preprocessing.encoders.cells import Cells
from widemargin.workbench.preprocessing.encoders.dates import Dates
from widemargin.workbench.preprocessing.encoders.numbers import Numbers, Pixels, SparseNumbers
from widemargin.workbench.preprocessing.encoders.words import Words

__all__ = ["Categories", "Cells", "Dates", "Encoder", "Numbers", "Pixels", "SparseNumbers", "Words"]

Encoder = Numbers | Pixels | SparseNumbers | Categories | Dates | Words
