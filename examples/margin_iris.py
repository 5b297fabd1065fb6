"""The maximum-margin line and a support vector regression on Fisher's irises."""

import common
import numpy as np
from sklearn.datasets import load_iris

from widemargin import SVC, SVR, plot

arguments = common.parse_arguments(__doc__)
iris = load_iris(as_frame=True)
C = 20  # Large enough that no flower lies inside the margin.

X = iris.data[["sepal length (cm)", "petal width (cm)"]]
y = np.where(iris.target == 0, "setosa", "other")
classifier = SVC(kernel="linear", C=C, tol=1e-6).fit(X, y)
margin = 2 / np.linalg.norm(classifier.coef_)
w, b = classifier.coef_[0].round(3) + 0.0, classifier.intercept_[0]
print(f"w = {w}, b = {b:.3f}, margin 2/|w| = {margin:.3f} cm")
print("Support vectors:", classifier.support_vectors_.tolist())
print(classifier.certificate_)

ax = plot.decision_regions(classifier, X, y)
ax.set_title(f"The maximum margin: 2/|w| = {margin:.2f} cm")
common.save_figure(ax, arguments, "iris_margin")

X, y = iris.data[["petal width (cm)"]], iris.data["sepal length (cm)"]
regressor = SVR(kernel="linear", C=C, epsilon=0.5).fit(X, y)
print(f"length = {regressor.coef_.item():.3f} * width + {regressor.intercept_.item():.3f}")
common.save_figure(plot.tube(regressor, X, y), arguments, "iris_tube")
