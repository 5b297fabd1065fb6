"""One interface to a fitted estimator, Pipeline, search or workbench Model."""

import copy
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator, is_outlier_detector
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from widemargin.core.arrays import Array
from widemargin.io.dataset import Dataset
from widemargin.plot.table_view import TableView, to_dense
from widemargin.plot.targets import decode_target, split_target
from widemargin.workbench.datasets.loading import (
    clear_matrix_columns,
    load_dataset,
    resolve_column_name,
)
from widemargin.workbench.model import Model
from widemargin.workbench.preprocessing.encoders import Categories, Numbers, Pixels, SparseNumbers
from widemargin.workbench.preprocessing.target_types import Classes
from widemargin.workbench.preprocessing.targets import get_column, read_target

# Ten times the solvers' default tolerance. A row this close to a margin counts as on it.
MARGIN_TOLERANCE = 1e-2


class EstimatorAdapter:
    """`model` takes the user's data; `estimator` is the innermost one, after `transformers`."""

    def __init__(self, model: Any) -> None:
        if not hasattr(model, "fit"):
            raise TypeError(f"Expected a fitted model first, but got {type(model).__name__}.")
        check_is_fitted(model)
        if hasattr(model, "cv_results_") and not hasattr(model, "predict"):
            raise ValueError("This search has no fitted model to draw. Run it with refit=True.")
        self.model = model
        self.estimator = model
        self.transformers: list[BaseEstimator] = []
        self._target_transformer: BaseEstimator | None = None
        self.image_shape: tuple[int, ...] | None = None
        while True:
            if hasattr(self.estimator, "best_estimator_"):
                self.estimator = self.estimator.best_estimator_
            elif isinstance(self.estimator, Pipeline):
                *steps, self.estimator = (step for _, step in self.estimator.steps)
                self.transformers += [step for step in steps if hasattr(step, "transform")]
            elif hasattr(self.estimator, "regressor_"):
                self._target_transformer = self.estimator.transformer_
                self.estimator = self.estimator.regressor_
            else:
                break
        self.is_outlier_detector = is_outlier_detector(self.estimator)
        self.classes: Array | None = getattr(self.estimator, "classes_", None)
        if self.is_outlier_detector:
            self.classes = np.array([-1, 1])

    def split_view(self, X: Any, y: Any) -> tuple[TableView, pd.Series | None]:
        X, target = self.split_data(X, y)
        return TableView.from_data(X), target

    def split_data(self, X: Any, y: Any) -> tuple[Any, pd.Series | None]:
        """Return the model's inputs and the target."""
        if isinstance(X, Dataset | str):
            raise TypeError("Only the workbench's Model reads files. Give this one a DataFrame.")
        return split_target(X, y)

    def require_classes(self, plot_name: str, alternative: str) -> Array:
        if self.classes is None:
            raise ValueError(
                f"{plot_name} needs a classifier, but this model is a regressor. Use {alternative}."
            )
        return self.classes

    @property
    def class_names(self) -> list[Any]:
        return ["outlier", "inlier"] if self.is_outlier_detector else list(np.asarray(self.classes))

    def transform(self, X: Any) -> Any:
        for transformer in self.transformers:
            X = transformer.transform(X)
        return X

    def transform_targets(self, targets: Array) -> Array:
        """Convert regression targets from the user's units to the estimator's."""
        if self._target_transformer is None:
            return targets
        return np.ravel(self._target_transformer.transform(targets[:, None]))

    def inverse_transform_targets(self, targets: Array) -> Array:
        if self._target_transformer is None:
            return targets
        return np.ravel(self._target_transformer.inverse_transform(targets[:, None]))

    def predict(self, X: Any) -> Array:
        return np.ravel(self.model.predict(X))

    def predict_codes(self, X: Any) -> Array:
        """Return the index in `classes` of each predicted class."""
        return pd.Index(self.classes).get_indexer(self.predict(X))

    def predict_proba(self, X: Any) -> Array | None:
        if not hasattr(self.estimator, "predict_proba"):
            return None
        return self.estimator.predict_proba(self.transform(X))

    def predict_scores(self, X: Any) -> Array | None:
        """Return one score per class, or for two classes one that is positive for the second."""
        if hasattr(self.estimator, "decision_function"):
            return self._compute_decisions(X, "ovr")
        probabilities = self.predict_proba(X)
        if probabilities is not None and probabilities.shape[1] == 2:
            return probabilities[:, 1] - 0.5
        return probabilities

    def _compute_decisions(self, X: Any, shape: str) -> Array:
        estimator = self.estimator
        if getattr(estimator, "decision_function_shape", shape) != shape:
            estimator = copy.copy(estimator).set_params(decision_function_shape=shape)
        return estimator.decision_function(self.transform(X))

    def compute_min_pairwise_margins(self, X: Any) -> Array:
        """Return each class's smallest signed decision value among its one-vs-one models."""
        decisions = self._compute_decisions(X, "ovo")
        margins = np.full((len(decisions), len(self.estimator.classes_)), np.inf)
        for pair, (first, second) in enumerate(combinations(range(margins.shape[1]), 2)):
            margins[:, first] = np.minimum(margins[:, first], decisions[:, pair])
            margins[:, second] = np.minimum(margins[:, second], -decisions[:, pair])
        return margins

    def estimate_flops_per_row(self, view: TableView) -> float:
        if getattr(self.estimator, "kernel", None) == "precomputed" and not self.transformers:
            raise ValueError("A precomputed kernel has no input columns to draw the model over.")
        vectors = getattr(self.estimator, "support_vectors_", np.empty((0, 0)))
        dense_count = view.table.shape[1] if sparse.issparse(view.matrix) else view.column_count
        class_count = 1 if self.classes is None else len(self.classes)
        return 400 * dense_count + vectors.size + (20 + class_count) * vectors.shape[0] + 1

    @property
    def loss(self) -> str:
        loss = getattr(self.estimator, "loss", "")
        return loss if isinstance(loss, str) else ""

    @property
    def is_kernel_machine(self) -> bool:
        return hasattr(self.estimator, "support_vectors_")

    @property
    def has_margins(self) -> bool:
        return not self.is_outlier_detector and (self.is_kernel_machine or "hinge" in self.loss)

    def find_support_vectors(self, view: TableView, indices: Array) -> tuple[Array, bool]:
        """Return a support vector mask over `indices`, and whether `view` is the training set."""
        vectors, support = self.estimator.support_vectors_, self.estimator.support_
        has_training_size = self.estimator.shape_fit_[0] == len(view)
        if not vectors.shape[0]:  # With a callable kernel, only the indices are stored.
            return np.isin(indices, support) & has_training_size, has_training_size
        # Match rows by a random projection, on which different rows almost never collide.
        direction = np.random.default_rng(0).uniform(1, 2, vectors.shape[1])
        rows = self.transform(view.take_rows(indices).data)
        keys = (rows if sparse.issparse(rows) else np.asarray(rows, float)) @ direction
        support_keys = vectors @ direction
        atol = 1e-13 * np.abs(support_keys).max()
        _, in_rows, in_support = np.intersect1d(indices, support, return_indices=True)
        if has_training_size and np.allclose(keys[in_rows], support_keys[in_support], 1e-9, atol):
            return np.isin(indices, support), True
        support_keys.sort()
        first_match = support_keys.searchsorted(keys - atol)
        return first_match < support_keys.searchsorted(keys + atol, "right"), False

    def get_weights(self, plot_name: str) -> Array:
        """Return one row of weights per class, or a single row for two classes or regression."""
        layers = getattr(self.estimator, "coefs_", [])
        weights = layers[0].T if len(layers) == 1 else getattr(self.estimator, "coef_", None)
        if weights is None:
            raise ValueError(
                f"{plot_name} needs a linear model, but this {type(self.estimator).__name__} has "
                "no weight for each column. decision_regions and tube draw any model."
            )
        weights = np.atleast_2d(to_dense(weights))
        class_count = 0 if self.classes is None else len(self.classes)
        if class_count == 2 and len(weights) == 2:
            return weights[1:] - weights[:1]
        if class_count > 2 and self.is_kernel_machine:  # Average each class's one-vs-one models.
            first, second = np.triu_indices(class_count, 1)
            signs = np.eye(class_count)[first] - np.eye(class_count)[second]
            return signs.T @ weights / (class_count - 1)
        return weights

    @property
    def has_hidden_layer(self) -> bool:
        return len(getattr(self.estimator, "coefs_", ())) > 1

    def get_pixel_weights(self) -> Array:
        """Like `get_weights`, but for a network return one row per unit of its first layer."""
        if self.has_hidden_layer:
            return self.estimator.coefs_[0].T
        return self.get_weights("weight_images")


class WorkbenchAdapter(EstimatorAdapter):
    """Adapts a workbench Model, which has its own encoders and knows its target column."""

    def __init__(self, model: Model) -> None:
        super().__init__(model.estimator)
        self.model = model
        self.image_shape = model.layout.image_shape or None
        if isinstance(model.target, Classes):
            self.classes = np.array(model.target.labels, object)

    def split_data(self, X: Any, y: Any) -> tuple[Any, pd.Series | None]:
        data = load_dataset(X, self.model.layout)
        target = self.model.target
        self.model.parse(TableView.from_data(data).take_rows([0]).data)  # Checks the columns.
        if isinstance(y, str):
            y = get_column(data, resolve_column_name(data, y))
        elif y is None and target.name in data.names:
            y = get_column(data, target.name)
        actual = split_target(data.table, y)[1]
        if actual is not None:  # Match the model's labels by value, as an evaluation does.
            target_data = replace(data, table=actual.to_frame(target.name))
            values, labels, _ = read_target(target_data, target)
            actual = decode_target(target.name, values, labels)
        table = data.table.loc[:, data.table.columns.isin(self.model.columns)]
        # A numeric column that the model encodes as categories is plotted as categories.
        encoders = self.model.features.encoders
        dtypes = {e.columns[0]: "category" for e in encoders if isinstance(e, Categories)}
        excluded = [target.name] if target.name in data.matrix_columns else []
        inputs = clear_matrix_columns(data, excluded)
        return replace(inputs, table=table.astype(dtypes) if dtypes else table), actual

    def transform(self, X: Any) -> Any:
        return self.model.transform(X)

    def transform_targets(self, targets: Array) -> Array:
        return (targets - self.model.target.centre) / self.model.target.scale

    def inverse_transform_targets(self, targets: Array) -> Array:
        return targets * self.model.target.scale + self.model.target.centre

    def predict(self, X: Any) -> Array:
        if self.classes is None:
            return self.model.predict(X)
        return self.classes[self.predict_codes(X)]

    def predict_codes(self, X: Any) -> Array:
        return self.model.predict_transformed(self.transform(X))

    def predict_proba(self, X: Any) -> Array | None:
        return self.model.predict_proba(X)

    def get_pixel_weights(self) -> Array:
        weights = super().get_pixel_weights()
        encoder = self.model.features.encoders[0]
        if isinstance(encoder, SparseNumbers):  # Restore the all-zero pixels that it dropped.
            full_weights = np.zeros((len(weights), len(self.model.layout.numbered_columns)))
            full_weights[:, encoder.used_columns] = weights[:, : len(encoder.used_columns)]
            return full_weights
        if not isinstance(encoder, Pixels | Numbers):
            raise ValueError("weight_images needs a model of images, but this one has no pixels.")
        return weights[:, : len(encoder.columns) or None]


def adapt_model(model: Any) -> EstimatorAdapter:
    return WorkbenchAdapter(model) if isinstance(model, Model) else EstimatorAdapter(model)
