"""The name, title and caption of each plot, in the order of a report."""

TITLES_AND_CAPTIONS = {
    "regions": (
        "Decision regions",
        "The background color is the predicted class. In a slice, a row's other columns may differ "
        "from those in the title, so a correctly classified row can lie in another class's region.",
    ),
    "tube": (
        "Prediction along one column",
        "In a slice, a row's other columns may differ from those in the title, so its distance "
        "from the curve is not its error.",
    ),
    "confusion": ("Confusion matrix", "Correct predictions lie on the diagonal."),
    "predicted": ("Predicted against actual", "Exact predictions lie on the diagonal."),
    "weights": ("Weights", "Red pixels raise the score, and blue ones lower it."),
    "misclassified": ("Misclassified images", "Each is labeled actual → predicted."),
    "roc": ("ROC curve", "Nearer the top left is better; the diagonal is chance level."),
    "precision-recall": ("Precision and recall", "Nearer the top right is better."),
    "calibration": ("Calibration", "Well-calibrated probabilities follow the diagonal."),
    "effects": ("Largest effects", "What changes the model's output most, with all else equal."),
    "search": (
        "Search",
        "Each candidate's accuracy, or negative squared error on the standardized target, "
        "within the training rows. Higher is better.",
    ),
    "cost": ("Cost", "The objective of gradient descent, on each step's batch of rows."),
    "histograms": ("Histograms", "Each column's values, stacked by the target."),
    "scatter-matrix": ("Scatter matrix", "Each pair of columns, marked by the target."),
}
# The plots of a saved model. A model file does not store the search results.
PLOT_KINDS = tuple(kind for kind in TITLES_AND_CAPTIONS if kind != "search")
