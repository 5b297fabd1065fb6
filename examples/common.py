"""Command-line options, data loading and figure output, shared by the examples."""

import argparse
import os
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from sklearn import datasets

import widemargin

# benchmarks/benchdata.py downloads into this directory.
DATA_DIRECTORY = Path(os.environ.get("WIDEMARGIN_DATA") or "~/.cache/widemargin-data").expanduser()


def parse_arguments(description, data_help=None):
    """`data_help` describes --data, for an example that reads a file."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--out", type=Path, default="figures", help="the output directory")
    parser.add_argument("--small", action="store_true", help="a quick run that needs no files")
    if data_help:
        parser.add_argument("--data", type=Path, help=data_help)
    return parser.parse_args()


def save_figure(ax, arguments, name):
    arguments.out.mkdir(parents=True, exist_ok=True)
    path = arguments.out / f"{name}.png"
    ax.figure.savefig(path, dpi=40 if arguments.small else 110)
    plt.close(ax.figure)
    print(f"Saved {path}")


def _find_dataset(arguments, name, relative_path):
    """The path of --data or of the downloaded dataset; None selects the small built-in one."""
    if arguments.data:
        if not arguments.data.exists():
            sys.exit(f"{arguments.data} does not exist.")
        return arguments.data
    if arguments.small:
        return None
    if (path := DATA_DIRECTORY / "raw" / relative_path).exists():
        return path
    print(
        f"Using a small built-in dataset. For the real one: python benchmarks/benchdata.py {name}"
    )
    return None


def load_digits(arguments):
    """The training and the test (images, labels), with flat images of values from 0 to 1.

    MNIST is by LeCun, Cortes and Burges. The small dataset is scikit-learn's copy of the 8 x 8
    digits of Alpaydin and Kaynak.
    """
    if not (directory := _find_dataset(arguments, "mnist", "mnist")):
        X, y = datasets.load_digits(return_X_y=True)
        X = np.float32(X / 16)
        return (X[:1400], y[:1400]), (X[1400:], y[1400:])

    def find_file(prefix):
        paths = (path for path in sorted(directory.glob(f"{prefix}*")) if path.is_file())
        return next(paths, None) or sys.exit(f"{directory} has no file named {prefix}*.")

    def read_split(split):
        images = widemargin.read(find_file(f"{split}-images"), labels=find_file(f"{split}-labels"))
        return images.matrix / np.float32(255), np.asarray(images.table["label"], int)

    return read_split("train"), read_split("t10k")


def load_reviews(arguments):
    """Texts and their sentiments: the IMDb reviews of Maas and others, or synthetic ones."""
    if path := _find_dataset(arguments, "imdb", "imdb/train.csv"):
        table = widemargin.read(path).table.dropna().astype(str)
        return table.iloc[:, 0].str.replace("<br />", " ").to_numpy(), table.iloc[:, -1].to_numpy()
    generator = np.random.default_rng(0)
    positive_words = "great moving superb funny gripping".split()
    negative_words = "awful dull clumsy boring wasted".split()
    nouns = "plot acting music ending script cast".split()
    labels = generator.random(500) < 0.5

    def generate_sentence(is_positive):
        matches_label = generator.random() < 0.85
        adjectives = positive_words if is_positive == matches_label else negative_words
        return f"The {generator.choice(nouns)} was {generator.choice(adjectives)}."

    texts = [" ".join(generate_sentence(label) for _ in range(5)) for label in labels]
    return np.array(texts), np.where(labels, "positive", "negative")
