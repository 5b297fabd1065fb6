"""Compute backends: CPU, GPU and Dask. Each implements the `Backend` protocol."""
