"""Infer what a file does not declare: dialect, header, column types and value conventions."""
