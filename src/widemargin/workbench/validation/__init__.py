"""Split rows without leakage, calibrate probabilities and score held-out predictions."""
