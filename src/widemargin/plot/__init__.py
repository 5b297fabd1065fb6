"""Plots of data, models and results. Every function takes `ax=` and returns an Axes."""

from widemargin.plot.costs import convergence_curve, cost_curve
from widemargin.plot.distributions import histograms, scatter_matrix
from widemargin.plot.effects import largest_effects
from widemargin.plot.images import misclassified, weight_images
from widemargin.plot.performance import confusion_matrix, predicted_against_actual
from widemargin.plot.predictions import Predictions
from widemargin.plot.regions import decision_boundary, decision_regions
from widemargin.plot.score_curves import calibration_curve, precision_recall_curve, roc_curve
from widemargin.plot.searches import search_map
from widemargin.plot.tubes import prediction_curve, tube

__all__ = [
    "Predictions",
    "calibration_curve",
    "confusion_matrix",
    "convergence_curve",
    "cost_curve",
    "decision_boundary",
    "decision_regions",
    "histograms",
    "largest_effects",
    "misclassified",
    "precision_recall_curve",
    "predicted_against_actual",
    "prediction_curve",
    "roc_curve",
    "scatter_matrix",
    "search_map",
    "tube",
    "weight_images",
]
