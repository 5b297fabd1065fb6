"""Generate the README's decision plot: python docs/images/decision_plot.py"""

from pathlib import Path

from matplotlib.figure import Figure
from PIL import Image
from sklearn.datasets import make_moons

from widemargin import SVC, plot

X, y = make_moons(200, noise=0.2, random_state=0)
model = SVC(C=10).fit(X, y)

figure = Figure(figsize=(7.2, 4), dpi=110, layout="constrained")
plot.decision_regions(model, X, y, ax=figure.add_subplot())

path = Path(__file__).with_suffix(".png")
figure.savefig(path)
Image.open(path).quantize(128).save(path, optimize=True)  # A palette reduces the file size.
