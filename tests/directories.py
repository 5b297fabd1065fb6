"""Synthetic tables, and directories of files that hold them."""

import numpy as np
import pandas as pd


def make_sales_table(row_count, seed=0):
    rng = np.random.default_rng(seed)
    size = rng.normal(size=row_count).round(3)
    town = rng.choice(["Ayr", "Ely", "Rye"], row_count)
    price = (2 * size + (town == "Ely") + rng.normal(size=row_count)).round(2)
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(60, size=row_count), "D")
    size[::17] = np.nan
    band = np.array(["low", "mid", "top"])[np.digitize(price, [-1, 1.5])]
    return pd.DataFrame({"size": size, "town": town, "day": days, "price": price, "band": band})


def write_partitions(directory, table, split_indices, suffixes=("csv", "parquet")):
    """Create `directory`, with one file for each partition of `table`, cycling over `suffixes`."""
    directory.mkdir()
    for index, rows in enumerate(np.split(np.arange(len(table)), split_indices)):
        suffix = suffixes[index % len(suffixes)]
        write = getattr(table.iloc[rows], f"to_{suffix}")
        write(directory / f"part.{index}.{suffix}", index=False)
    return directory


def write_files(directory, text_by_name):
    for name, text in text_by_name.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    return directory
