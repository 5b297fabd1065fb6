"""Kernel formulas, error bounds and solver steps that several backends share."""
