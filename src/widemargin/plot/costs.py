"""Training curves of gradient descent."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter
from numpy.typing import ArrayLike

from widemargin.core.arrays import Array
from widemargin.plot import style

type Costs = ArrayLike | Mapping[str, Any]


def cost_curve(
    costs: Costs,
    *,
    steps: ArrayLike | None = None,
    optimum: float | None = None,
    label: str = "cost",
    ax: Axes | None = None,
) -> Axes:
    """Plot the cost at each step, with a line at the exact `optimum`. Call again to add a run.

    `costs` is a list, or a descent's history, whose validation costs are then drawn too.
    """
    run = _parse_history(costs, steps)
    ax = style.ensure_axes(ax)
    handles = _draw_run(ax, *run, label)
    if isinstance(costs, Mapping) and "validation_cost" in costs:
        validation = _parse_history(costs["validation_cost"], costs["validation_step"])
        handles += _draw_run(ax, *validation, f"{label}, validation")
    drawn_optima = [np.asarray(ln.get_ydata())[0] for ln in ax.lines if ln.get_gid() == "optimum"]
    if optimum is not None and optimum not in drawn_optima:
        text = f"exact optimum, {style.format_number(optimum)}"
        options: style.Options = {"color": style.BLACK, "linestyle": ":", "linewidth": 1.2}
        handles.append(ax.axhline(optimum, label=text, gid="optimum", **options))
    ax.set_ylabel("cost")
    style.extend_legend(ax, handles, loc="upper right")
    return ax


def convergence_curve(
    costs: Costs,
    *,
    steps: ArrayLike | None = None,
    optimum: float | None = None,
    label: str = "cost",
    ax: Axes | None = None,
) -> Axes:
    """Plot the cost minus `optimum`, or else minus its own minimum, on a log scale."""
    x, y = _parse_history(costs, steps)
    excess = y - (np.nanmin(y) if optimum is None else optimum)
    ax = style.ensure_axes(ax)
    handles = _draw_run(ax, x, np.where(excess > 0, excess, np.nan), label)
    if (excess > 0).any():
        ax.set_yscale("log")
        # The default formatter of a log scale uses mathtext, whose parser is not thread-safe.
        formatter = FuncFormatter(lambda value, _: f"{value:g}")
        low, high = sorted(ax.get_ylim())
        ax.yaxis.set_major_formatter(formatter)
        ax.yaxis.set_minor_formatter(formatter if high < 10 * low else NullFormatter())
    ax.set_ylabel(f"cost above {'its minimum' if optimum is None else 'the exact optimum'}")
    style.extend_legend(ax, handles, loc="upper right")
    return ax


def _parse_history(costs: Costs, steps: ArrayLike | None) -> tuple[Array, Array]:
    """Return the steps and the costs as arrays, with NaN for each non-finite cost."""
    y = np.asarray(costs["cost"] if isinstance(costs, Mapping) else costs, float)
    if y.ndim != 1 or not np.isfinite(y).any():
        raise ValueError("Expected a list of costs, one for each step, and at least one finite.")
    x = np.arange(len(y)) if steps is None else np.asarray(steps)
    if x.shape != y.shape:
        raise ValueError(f"There are {len(y):,} costs, but {x.size:,} steps.")
    return x, np.where(np.isfinite(y), y, np.nan)


def _draw_run(ax: Axes, steps: Array, values: Array, label: str) -> list[Line2D]:
    index = sum(line.get_gid() == "run" for line in ax.lines)
    options = style.get_line_style(index, has_marker=len(steps) < 30)
    ax.set_xlabel("step")
    ax.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    return ax.plot(steps, values, label=style.format_label(label), gid="run", lw=1.3, **options)
