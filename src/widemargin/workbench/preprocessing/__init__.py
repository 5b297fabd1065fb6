"""Infer the target and the role of each column, and encode the inputs as features."""
