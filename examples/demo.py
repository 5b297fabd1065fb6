"""Run two commands on the example files, then time one fit against scikit-learn."""

import subprocess
import sys
import time
from pathlib import Path

from sklearn import datasets, svm

import widemargin

print("(The first run compiles the solvers.)")
for command in ("evaluate examples/iris.arff", "predict examples/rent.csv"):
    print(f"\n$ widemargin {command}\n", flush=True)
    arguments = [sys.executable, "-m", "widemargin", *command.split()]
    subprocess.run(arguments, cwd=Path(__file__).resolve().parents[1], check=True)

X, y = datasets.make_classification(20_000, n_informative=10, flip_y=0.05, random_state=0)
print(f"\nAn RBF SVM on {len(X):,} generated rows", flush=True)
widemargin.SVC().fit(X, y)  # Compiles the loops for data of this shape, once.
for library in (widemargin, svm):
    start_time = time.perf_counter()
    model = library.SVC().fit(X, y)
    seconds = time.perf_counter() - start_time
    print(f"  {library.__name__:<12} {seconds:5.2f} s, {len(model.support_):,} support vectors")
