"""A model of your own: a small convolutional network in Flax, on handwritten digits."""

import math

import common
import jax
import numpy as np
import optax

from widemargin import LogisticRegression, descent, plot

try:
    from flax import linen as nn
except ModuleNotFoundError:
    raise SystemExit("This example needs Flax: pip install flax") from None

arguments = common.parse_arguments(__doc__, data_help="a directory with MNIST's four IDX files")
(X, y), (X_test, y_test) = common.load_digits(arguments)
image_width = math.isqrt(X.shape[1])


class Network(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = x.reshape(-1, image_width, image_width, 1)
        for width in (16, 32):
            x = nn.relu(nn.Conv(width, (5, 5), strides=2)(x))
        x = nn.relu(nn.Dense(64)(x.reshape(len(x), -1)))
        return nn.Dense(10)(x)


network, validation_size = Network(), len(y) // 12
run = descent.train(
    jax.jit(network.init)(jax.random.key(0), X[:1]),
    network.apply,
    descent.cross_entropy,
    (X[validation_size:], y[validation_size:]),
    optax.adam(0.002),
    batch_size=100,
    steps=200 if arguments.small else 2000,
    validation=(X[:validation_size], y[:validation_size]),
    validate_every=50 if arguments.small else 200,
    patience=4,
    verbose=True,
)
print(f"Stopped after {run.steps:,} steps ({run.reason}).")

predictions = np.asarray(jax.jit(network.apply)(run.variables, X_test)).argmax(axis=1)
exact = LogisticRegression(C=1).fit(X[validation_size:], y[validation_size:])
accuracy = np.mean(predictions == y_test)
print(f"Test accuracy: {accuracy:.2%}; exact softmax regression: {exact.score(X_test, y_test):.2%}")

history = run.history
# The lowest cost that softmax regression can reach on these rows, with its weak penalty.
optimum = exact.certificate_.objective / (len(y) - validation_size)
ax = plot.cost_curve(history["cost"], optimum=optimum, label="training batches")
plot.cost_curve(
    history["validation_cost"], steps=history["validation_step"], label="validation", ax=ax
)
ax.set_title("The network, against the exact optimum of softmax regression")
common.save_figure(ax, arguments, "convnet_cost")
common.save_figure(
    plot.misclassified(plot.Predictions(y_test, predictions), X_test), arguments, "convnet_errors"
)
