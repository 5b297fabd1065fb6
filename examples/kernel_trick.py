"""The kernel trick: circles that no line separates, with an explicit feature and an RBF kernel."""

import common
import pandas as pd
from sklearn.datasets import load_iris, make_circles

from widemargin import SVC, plot

arguments = common.parse_arguments(__doc__)
row_count, C, gamma = 100 if arguments.small else 400, 10, 1.0
points, y = make_circles(row_count, factor=0.4, noise=0.1, random_state=0)
X = pd.DataFrame(points, columns=["x", "y"])
accuracies = {"line": SVC(kernel="linear").fit(X, y).score(X, y)}
print(f"A line in the plane: accuracy {accuracies['line']:.1%}")

# With a third feature, a plane separates the circles. The figure shows the slice at y = 0.
X_mapped = X.assign(z=X.x**2 + X.y**2)
plane = SVC(kernel="linear", C=C).fit(X_mapped, y)
accuracies["plane"] = plane.score(X_mapped, y)
print(f"A plane, with z = x^2 + y^2: accuracy {accuracies['plane']:.1%}")
ax = plot.decision_regions(plane, X_mapped, y, columns=["x", "z"], at={"y": 0})
ax.set_title("The circles with the feature z = x² + y², and their plane at y = 0")
common.save_figure(ax, arguments, "circles_mapped")

# A kernel applies a feature map without computing the features.
rbf = SVC(kernel="rbf", C=C, gamma=gamma).fit(X, y)
accuracies["rbf"] = rbf.score(X, y)
print(f"An RBF kernel: accuracy {accuracies['rbf']:.1%}, {len(rbf.support_)} support vectors")
common.save_figure(plot.decision_regions(rbf, X, y), arguments, "circles_rbf")

iris = load_iris(as_frame=True)
X, y = iris.data[["sepal length (cm)", "petal width (cm)"]], iris.target_names[iris.target]
multiclass = SVC(kernel="rbf", C=C, gamma=gamma).fit(X, y)
print(f"Three species of iris, RBF kernel: accuracy {multiclass.score(X, y):.1%}")
common.save_figure(plot.decision_regions(multiclass, X, y), arguments, "iris_species")
