"""Readers that load every supported file format into a `Dataset`."""
