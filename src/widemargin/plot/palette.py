"""The color of each class."""

from functools import cache
from itertools import product

import numpy as np
from matplotlib.colors import to_hex, to_rgba_array

# The Okabe-Ito colorblind-safe palette, with indigo instead of black.
COLORS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#332288", "#C9BC1F")
_MAX_COLOR_COUNT = 64
_LUMA_WEIGHTS = np.array([0.3, 0.59, 0.11])
# A marker must contrast with both the black lines and the white background.
_MIN_LUMA = 0.15
_MAX_LUMA = 0.72
_DISTANCE_WEIGHTS = np.array([2, 4, 3])  # Perceptual weights of squared RGB differences.


@cache
def _compute_extended_palette() -> list[str]:
    """Extend `COLORS` by farthest-point sampling of the RGB cube."""
    cube = np.array(list(product(np.linspace(0, 1, 12), repeat=3)))
    luma = cube @ _LUMA_WEIGHTS
    cube = cube[(luma > _MIN_LUMA) & (luma < _MAX_LUMA) & (np.ptp(cube, axis=1) > 0.2)]
    selected = to_rgba_array(COLORS)[:, :3]
    while len(selected) < _MAX_COLOR_COUNT:
        distances = (cube[:, None] - selected) ** 2 @ _DISTANCE_WEIGHTS
        selected = np.vstack([selected, cube[distances.min(axis=1).argmax()]])
    return [*COLORS, *map(to_hex, selected[len(COLORS) :])]


def get_color(index: int) -> str:
    if 0 <= index < len(COLORS):
        return COLORS[index]
    return _compute_extended_palette()[index % _MAX_COLOR_COUNT]
