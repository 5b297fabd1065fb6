"""Load a path, a directory of files or a DataFrame as a validated Dataset."""
