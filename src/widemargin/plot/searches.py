"""The scores of a hyperparameter search."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.ticker import MaxNLocator
from scipy.spatial import KDTree

from widemargin.core.arrays import Array
from widemargin.plot import style
from widemargin.plot.table_view import is_numeric

_MIN_FONT_POINTS = 5.5
_HEATMAP_PIXELS = 400


def search_map(
    search: Any, *, x: str = "C", y: str = "gamma", score: str | None = None, ax: Axes | None = None
) -> Axes:
    """Plot a search's mean test score over two hyperparameters, and star the best candidate.

    `search` is a fitted search or its `cv_results_`. Each point shows the maximum over any other
    hyperparameters. If only one of `x` and `y` was searched, the plot is a curve.
    """
    results = getattr(search, "cv_results_", search)
    if not isinstance(results, dict | pd.DataFrame):
        raise TypeError("search_map needs a fitted search, or its cv_results_.")
    metrics = [key.removeprefix("mean_test_") for key in results if key.startswith("mean_test_")]
    refit = getattr(search, "refit", None)
    score = score or (refit if refit in metrics else next(iter(metrics), None))
    if score not in metrics:
        raise ValueError(f"This search has no score {score!r}. It has {metrics}.")
    scores = np.asarray(results[f"mean_test_{score}"], float)
    params = pd.DataFrame(list(results["params"]))
    if params.empty:
        raise ValueError("There was no search to draw: no candidate was tried.")
    # A Pipeline's parameter, such as svc__C, may be given without its prefix.
    columns = {name.rpartition("__")[2]: params[name] for name in params} | dict(params.items())
    names = [name for name in (x, y) if name in columns]
    if not names:
        raise ValueError(f"This search tried {list(params)}, not {x!r} or {y!r}. Give x= and y=.")
    names = [name for name in names if columns[name].nunique() > 1] or names[:1]
    if not np.isfinite(scores).any():
        raise ValueError("Every candidate of this search failed, so there is no score to draw.")

    ax = style.ensure_axes(ax, (6.8, 5))
    scoring = getattr(search, "scoring", None)
    label = f"mean test {scoring if isinstance(scoring, str) else score}".replace("_", " ")
    coordinates = [_set_up_axis(ax, k, name, columns[name]) for k, name in enumerate(names)]
    best = getattr(search, "best_index_", None) if score in (refit, "score") else None
    if best is None:
        best = np.nanargmin(results.get(f"rank_test_{score}", -scores))
    # Scores on samples of different sizes are not comparable, so group by size too.
    sizes = np.asarray(results.get("n_rows", np.zeros(len(scores), int)))
    grouped_scores = pd.Series(scores).groupby([sizes, *coordinates]).max()
    if len(names) == 1:
        best_point = coordinates[0][best], scores[best]
        _draw_curves(ax, grouped_scores, label)
    else:
        best_point = coordinates[0][best], coordinates[1][best]
        _draw_heatmap(ax, grouped_scores, best_point, label)
    ax.plot(*best_point, "*", markersize=14, color="white", mec=style.BLACK, gid="best")
    settings = ", ".join(f"{name} = {_format_parameter(columns[name][best])}" for name in names)
    sample = f", on {sizes[best]:,} rows" if np.ptp(sizes) else ""
    style.set_title(ax, f"Best: {style.format_number(scores[best])} at {settings}{sample}")
    return ax


def _format_parameter(value: object) -> str:
    if isinstance(value, int | float | np.number):
        return "not set" if np.isnan(value) else f"{float(f'{value:.3g}'):.5g}"
    return style.format_label(value, 16)


def _set_up_axis(ax: Axes, dimension: int, name: str, values: pd.Series) -> Array:
    """Label an axis. Return the coordinates: logarithms if all exist, else category indices."""
    axis = (ax.xaxis, ax.yaxis)[dimension]
    axis.set_label_text(name, **style.get_text_options(name))
    if is_numeric(values) and (values > 0).all() and np.isfinite(values).all():
        coordinates = np.log10(values.to_numpy(float))
        ticks = np.unique(coordinates)
        if len(ticks) > 10 or np.diff(ticks).min(initial=np.inf) < np.ptp(ticks) / 12:
            uniform_ticks = MaxNLocator(7, integer=True).tick_values(ticks[0], ticks[-1])
            ticks = np.log10([float(f"{10**tick:.2g}") for tick in uniform_ticks])
        axis.set_ticks(ticks, [_format_parameter(10**tick) for tick in ticks], fontsize=9)
        return coordinates
    codes, categories = pd.factorize(values, sort=True, use_na_sentinel=False)
    labels = [_format_parameter(category) for category in categories]
    style.set_category_ticks(axis, labels, style.get_size_in_points(ax)[dimension])
    return codes


def _draw_curves(ax: Axes, grouped_scores: pd.Series, label: str) -> None:
    lines = []
    for index, size in enumerate(grouped_scores.index.unique(0)):
        curve = grouped_scores[size]
        options = style.get_line_style(index, has_marker=True)
        lines += ax.plot(
            curve.index, curve.to_numpy(), label=f"{size:,} rows", gid="scores", **options
        )
    ax.set_ylabel(label, **style.get_text_options(label))
    style.extend_legend(ax, lines if len(lines) > 1 else [], loc="best")


def _draw_heatmap(
    ax: Axes, grouped_scores: pd.Series, best_point: tuple[float, float], label: str
) -> None:
    """Color each pixel by its nearest candidate, at the sample size with most candidates."""
    size = grouped_scores.groupby(level=0).count().idxmax()
    points = grouped_scores[size].index.to_frame().to_numpy(float)
    scores = grouped_scores[size].to_numpy()
    all_points = grouped_scores.index.to_frame().to_numpy(float)[:, 1:]
    if len(points) < len(all_points):
        label += f", on {size:,} rows"
    spacings = [np.diff(np.unique(values)) for values in all_points.T]
    padding = [spacing.max() / 2 for spacing in spacings]
    low, high = all_points.min(axis=0) - padding, all_points.max(axis=0) + padding
    pixels = np.stack(np.meshgrid(*np.linspace(low, high, _HEATMAP_PIXELS).T), axis=-1)
    # Clip the worst quartile, which would otherwise hide the differences among the best scores.
    vmin, vmax = np.nanquantile(scores, [0.25, 1])
    vmin = vmin if vmin < vmax else np.nanmin(scores)
    norm = Normalize(vmin, vmax)
    image = ax.imshow(
        scores[KDTree(points).query(pixels)[1]],
        cmap="viridis",
        norm=norm,
        extent=(low[0], high[0], low[1], high[1]),
        origin="lower",
        aspect="auto",
        interpolation="nearest",
    )
    ax.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]))
    style.add_colorbar(ax, image, label, extend="min" if np.nanmin(scores) < vmin else "neither")
    cell_fractions = np.array([spacing.min() for spacing in spacings]) / (high - low)
    cell_width, cell_height = cell_fractions * style.get_size_in_points(ax)
    texts = ["failed" if np.isnan(score) else style.format_number(score) for score in scores]
    font_size = min(8, 1.35 * cell_width / max(map(len, texts)), cell_height / 4)
    is_full_grid = len(all_points) == len(points) == (len(spacings[0]) + 1) * (len(spacings[1]) + 1)
    if not is_full_grid or font_size < _MIN_FONT_POINTS:
        ax.plot(*all_points.T, "wo", markersize=3.5, mec=style.BLACK, mew=0.5, gid="tried")
        return
    for (x, y), score, text in zip(points, scores, texts, strict=True):
        color = "white" if norm(score) < 0.55 else style.BLACK
        if (x, y) != best_point:  # The title shows the best score.
            ax.text(x, y, text, ha="center", va="center", fontsize=font_size, color=color)
