"""Train and evaluate models on a user's data. Each command calls one of these functions.

Data is a path, a Dataset or a DataFrame, and options are named as the command's flags are:

>>> from widemargin import workbench
>>> workbench.evaluate("examples/iris.arff", model="svm", C=10).metrics["accuracy"] > 0.9
True
"""

from widemargin.workbench.commands.cluster import Clusters, cluster
from widemargin.workbench.commands.compare import Comparison, compare
from widemargin.workbench.commands.describe import Column, Description, describe
from widemargin.workbench.commands.evaluate import Evaluation, evaluate
from widemargin.workbench.commands.fill import Filling, fill
from widemargin.workbench.commands.outliers import Outliers, outliers
from widemargin.workbench.commands.predict import Predictions, predict
from widemargin.workbench.commands.train import Training, train
from widemargin.workbench.effects import Effect
from widemargin.workbench.model import Model
from widemargin.workbench.model_selection import Candidate, Choice
from widemargin.workbench.preprocessing.target_types import Classes, Quantity
from widemargin.workbench.progress import Progress
from widemargin.workbench.result_tables import write_csv
from widemargin.workbench.settings import Settings
from widemargin.workbench.splitter import Splitting
from widemargin.workbench.validation.metrics import ClassMetrics, HeldOut

__all__ = [
    "Candidate",
    "Choice",
    "ClassMetrics",
    "Classes",
    "Clusters",
    "Column",
    "Comparison",
    "Description",
    "Effect",
    "Evaluation",
    "Filling",
    "HeldOut",
    "Model",
    "Outliers",
    "Predictions",
    "Progress",
    "Quantity",
    "Settings",
    "Splitting",
    "Training",
    "cluster",
    "compare",
    "describe",
    "evaluate",
    "fill",
    "outliers",
    "predict",
    "train",
    "write_csv",
]
