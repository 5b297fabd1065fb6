"""Linear models: losses and penalties, the solvers that combine them, and their certificate."""
