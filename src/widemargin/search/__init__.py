"""Cross-validated hyperparameter searches whose fits share computation."""
