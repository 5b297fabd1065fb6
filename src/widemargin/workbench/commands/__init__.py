"""The workbench's public functions, one module for each, with their result types."""
