"""A linear SVM, an SVR and a kernel SVM by gradient descent, each beside its exact optimum."""

import common
import numpy as np
from sklearn.datasets import load_iris, make_circles
from sklearn.metrics.pairwise import rbf_kernel

from widemargin import SVC, SVR, DescentClassifier, DescentRegressor, descent, plot

arguments = common.parse_arguments(__doc__)
iris = load_iris(as_frame=True)
C = 20
# C * the summed loss + |w|^2 / 2 has the same optimum as the mean loss + alpha * |w|^2 / 2.
parameters = {"alpha": 1 / (C * len(iris.data)), "steps": 5000 if arguments.small else 50_000}

X = iris.data[["sepal length (cm)", "petal width (cm)"]]
y = np.where(iris.target == 0, "setosa", "other")
classifiers = {
    "exact": SVC(kernel="linear", C=C, tol=1e-6).fit(X, y),
    "descent": DescentClassifier(loss="hinge", **parameters).fit(X, y),
}
margins = {name: 2 / np.linalg.norm(fitted.coef_) for name, fitted in classifiers.items()}
print(f"Margin: {margins['descent']:.3f} cm by descent, {margins['exact']:.3f} cm exactly")
ax = plot.decision_regions(classifiers["exact"], X, y)
plot.decision_boundary(classifiers["descent"], X, label="descent", ax=ax)
common.save_figure(ax, arguments, "descent_margin")

X, y = iris.data[["petal width (cm)"]], iris.data["sepal length (cm)"]
regressors = {
    "exact": SVR(kernel="linear", C=C, epsilon=0.5).fit(X, y),
    "descent": DescentRegressor(loss="epsilon_insensitive", epsilon=0.5, **parameters).fit(X, y),
}
slopes = {name: fitted.coef_.item() for name, fitted in regressors.items()}
print(f"SVR slope: {slopes['descent']:.3f} by descent, {slopes['exact']:.3f} exactly")
ax = plot.tube(regressors["exact"], X, y)
plot.prediction_curve(regressors["descent"], X, label="descent", ax=ax)
common.save_figure(ax, arguments, "descent_tube")

# A kernel SVM has a coefficient for each training row, and |w|^2 = a K a.
row_count, C, gamma = 100 if arguments.small else 400, 10, 1.0
X, y = make_circles(row_count, factor=0.4, noise=0.1, random_state=0)
K = rbf_kernel(X, gamma=gamma)


def compute_scores(variables, kernel_rows):
    return kernel_rows @ variables["a"] + variables["b"]


def compute_penalty(variables):
    return variables["a"] @ K @ variables["a"] / (2 * C * row_count)


initial_variables = {"a": np.zeros(row_count), "b": 0.0}
problem = compute_scores, descent.hinge, (K, y)
run = descent.train(
    initial_variables,
    *problem,
    "adam",
    learning_rate=lambda step: 0.05 * (1 - step / 2000),
    steps=2000,
    penalty=compute_penalty,
)
exact = SVC(kernel="rbf", C=C, gamma=gamma).fit(X, y)
optimal_variables = {"a": np.zeros(row_count), "b": exact.intercept_[0]}
optimal_variables["a"][exact.support_] = exact.dual_coef_[0]
optimum = descent.evaluate(optimal_variables, *problem).cost + compute_penalty(optimal_variables)
print(f"Kernel SVM cost: {run.history['cost'][-1]:.5f} by descent, {optimum:.5f} exactly")
ax = plot.convergence_curve(run.history["cost"], optimum=optimum, label="descent")
common.save_figure(ax, arguments, "descent_convergence")
