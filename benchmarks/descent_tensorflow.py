"""The TensorFlow side of descent.py: one model in a compat.v1 session, on given batches.

It runs in TensorFlow's own environment, as `python descent_tensorflow.py PROBLEM.npz RESULT.npz`.
"""

import sys
import time

import numpy as np
import tensorflow.compat.v1 as tf

tf.disable_v2_behavior()
problem = dict(np.load(sys.argv[1]))
X, labels, tol = problem["X"], problem["y"], float(problem["tol"])
n_outputs = 1 if labels.max() == 1 else labels.max() + 1
targets = np.float32(labels[:, None] if n_outputs == 1 else np.eye(n_outputs)[labels])
# Sliced in advance, so that only the session's own work is timed.
batches = [(X[rows], targets[rows]) for rows in problem["batches"]]

start_time = time.perf_counter()
x, y = tf.placeholder(tf.float32, [None, X.shape[1]]), tf.placeholder(tf.float32, [None, n_outputs])
W, b = tf.Variable(tf.zeros([X.shape[1], n_outputs])), tf.Variable(tf.zeros([n_outputs]))
if n_outputs == 1:
    losses = tf.nn.sigmoid_cross_entropy_with_logits(labels=y, logits=tf.matmul(x, W) + b)
else:
    losses = tf.nn.softmax_cross_entropy_with_logits_v2(labels=y, logits=tf.matmul(x, W) + b)
cost = tf.reduce_mean(losses)
update = tf.train.GradientDescentOptimizer(float(problem["rate"])).minimize(cost)
initializer = tf.global_variables_initializer()


def run_steps(session, max_steps):
    """The steps taken, and the seconds that they took."""
    session.run(initializer)
    previous_cost, loop_start_time = np.inf, time.perf_counter()
    for step in range(max_steps):
        inputs, batch_targets = batches[step % len(batches)]
        value, _ = session.run([cost, update], {x: inputs, y: batch_targets})
        if abs(value - previous_cost) < tol:
            break
        previous_cost = value
    return step + 1, time.perf_counter() - loop_start_time


with tf.Session() as session:
    run_steps(session, 1)
    setup = time.perf_counter() - start_time
    steps, seconds = min(run_steps(session, int(problem["steps"])) for _ in range(5))
    weights, intercepts = session.run([W, b])
np.savez(
    sys.argv[2],
    W=weights,
    b=intercepts,
    steps=steps,
    seconds=seconds,
    setup=setup,
    version=tf.__version__,
)
