"""Logistic regression on two Gaussian clouds: by gradient descent, and exactly."""

import copy

import common
import jax.numpy as jnp
import numpy as np
import pandas as pd

from widemargin import LogisticRegression, descent, plot

arguments = common.parse_arguments(__doc__)
class_size = 1000  # Far fewer points would be separable, and the cost would have no minimum.
generator = np.random.default_rng(0)
points = np.vstack([generator.normal(center, 1, (class_size, 2)) for center in ((3, 2), (7, 6))])
X, y = pd.DataFrame(points, columns=["x1", "x2"]), np.repeat([0, 1], class_size)


def model(variables, x):
    return x @ variables["w"] + variables["b"]


def cost(scores, labels):
    """-log of the probability, sigmoid(score), that the model gives to the true label."""
    return jnp.logaddexp(0, scores) - labels * scores


initial_variables = {"w": np.zeros(2), "b": 0.0}
run = descent.train(
    initial_variables, model, cost, (X, y), "sgd", learning_rate=0.1, epochs=2000, tol=1e-4
)
print(f"Descent stopped after {run.steps} epochs ({run.reason}).")

exact = LogisticRegression(C=np.inf, tol=1e-8).fit(X, y)
optimum = {"w": exact.coef_[0], "b": exact.intercept_[0]}
results = {}
for name, variables in (("descent", run.variables), ("exact", optimum)):
    results[name] = evaluation = descent.evaluate(variables, model, cost, (X, y))
    w, b = variables["w"], variables["b"]
    boundary = f"{w[0]:.2f} x1 {w[1]:+.2f} x2 {b:+.2f} = 0"
    print(f"{name:>8}: cost {evaluation.cost:.4f}, accuracy {evaluation.accuracy:.2%}, {boundary}")

descent_model = copy.copy(exact)  # The plots take an estimator, so this one gets descent's weights.
descent_model.coef_, descent_model.intercept_ = run.variables["w"][None], run.variables["b"][None]
ax = plot.decision_regions(exact, X, y)
plot.decision_boundary(descent_model, X, label=f"descent, {run.steps} epochs", ax=ax)
ax.set_title("The exact boundary, and where descent stopped")
common.save_figure(ax, arguments, "clouds")
ax = plot.cost_curve(run.history["cost"], optimum=results["exact"].cost, label="descent")
common.save_figure(ax, arguments, "clouds_cost")
