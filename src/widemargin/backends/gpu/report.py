"""Column indices of the float64 table that is downloaded once per round, with a row per problem."""

from __future__ import annotations

import triton.language as tl

# The KKT state. Each of the first four has two columns, one per group.
MIN_RIGHT_DERIVATIVE = tl.constexpr(0)
MAX_LEFT_DERIVATIVE = tl.constexpr(2)
RHO = tl.constexpr(4)  # The multiplier of the equality constraint, as in LIBSVM.
FREE_COUNT = tl.constexpr(6)
MAX_VIOLATION = tl.constexpr(8)
ACTIVE_COUNT = tl.constexpr(9)
# The result of the last SMO launch.
STEP_COUNT = tl.constexpr(10)
IS_UNFINISHED = tl.constexpr(11)
WORKING_FREE_COUNT = tl.constexpr(12)
# Totals over the changes in beta since the working set was selected.
CHANGED_COUNT = tl.constexpr(13)
RELEASED_COUNT = tl.constexpr(14)  # Variables that left a bound.
SQUARED_CHANGE = tl.constexpr(15)  # The sum of (change * row magnitude)^2.
MAX_MAGNITUDE = tl.constexpr(16)
COLUMN_COUNT = tl.constexpr(17)
