"""Functions that read the drawn data back from a plot."""

from xml.etree import ElementTree

import numpy as np
from matplotlib.figure import Figure
from matplotlib.path import Path


def create_axes(**figure_options):
    return Figure(**figure_options).add_subplot()


def get_points(ax, gid):
    points = np.vstack([line.get_xydata() for line in ax.lines if line.get_gid() == gid])
    return points[~np.isnan(points).any(axis=1)]


def get_legend_labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def get_tick_labels(axis):
    return [label.get_text() for label in axis.get_ticklabels()]


def get_region_classes(ax, points):
    """Return the index of the class whose filled region contains each point, or -1."""
    classes = np.full(len(points), -1)
    for region in ax.collections:
        polygons = region.get_paths()[0].to_polygons()
        depth = sum(Path(polygon).contains_points(points).astype(int) for polygon in polygons)
        classes[depth % 2 == 1] = int(region.get_gid().split()[1])
    return classes


def get_matrix_cells(ax):
    """Map each (actual, predicted) pair of a confusion matrix to the text of its cell."""
    columns, rows = get_tick_labels(ax.xaxis), get_tick_labels(ax.yaxis)
    texts = {text.get_position(): text.get_text() for text in ax.texts}
    return {(rows[y], columns[x]): text for (x, y), text in texts.items()}


def get_bar_widths(ax):
    widths = [bar.get_width() for bar in ax.patches]
    return dict(zip(get_tick_labels(ax.yaxis), widths, strict=True))


def get_svg_texts(svg):
    return {"".join(text.itertext()) for text in ElementTree.fromstring(svg).findall(".//{*}text")}
