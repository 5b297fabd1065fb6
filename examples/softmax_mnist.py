"""Softmax regression on handwritten digits, then a network with one hidden layer."""

import common
import numpy as np

from widemargin import DescentClassifier, LogisticRegression, descent, plot

arguments = common.parse_arguments(__doc__, data_help="a directory with MNIST's four IDX files")
(X, y), (X_test, y_test) = train, test = common.load_digits(arguments)


def model(variables, x):
    return x @ variables["W"] + variables["b"]


initial_variables = {"W": np.zeros((X.shape[1], 10)), "b": np.zeros(10)}
run = descent.train(
    initial_variables,
    model,
    descent.cross_entropy,
    train,
    learning_rate=0.5,
    batch_size=100,
    steps=1000,
    snapshots=[0, 1, 10, 30, 100, 300, 1000],
)
accuracies = {}
for step in (0, 1, 10, 1000):
    _, accuracies[step] = descent.evaluate(run.snapshots[step], model, descent.cross_entropy, test)
    print(f"Test accuracy after {step:>4} steps: {accuracies[step]:.2%}")

# Without a penalty, the weights of rarely used pixels have no finite optimum. C=1 is weak.
exact = LogisticRegression(C=1).fit(X, y)
print(f"Test accuracy at the exact optimum: {exact.score(X_test, y_test):.2%}")


def compute_objective(variables):
    """The objective of the exact solver, divided by the number of rows."""
    mean = descent.evaluate(variables, model, descent.cross_entropy, train).cost
    return mean + np.sum(variables["W"] ** 2) / (2 * len(y))


costs = [compute_objective(variables) for variables in run.snapshots.values()]
optimum = compute_objective({"W": exact.coef_.T, "b": exact.intercept_})
ax = plot.cost_curve(costs, steps=list(run.snapshots), optimum=optimum, label="descent")
common.save_figure(ax, arguments, "softmax_cost")
predictions = plot.Predictions(y_test, model(run.variables, X_test).argmax(axis=1))
common.save_figure(plot.weight_images(run.variables["W"].T), arguments, "softmax_weights")
common.save_figure(plot.misclassified(predictions, X_test), arguments, "softmax_misclassified")
common.save_figure(plot.confusion_matrix(predictions), arguments, "softmax_confusion")

steps = 300 if arguments.small else 6000
network = DescentClassifier(hidden=(256,), optimizer="adam", batch_size=100, steps=steps).fit(X, y)
accuracies["network"] = network.score(X_test, y_test)
print(f"Test accuracy with 256 hidden units, Adam, {steps:,} steps: {accuracies['network']:.2%}")
