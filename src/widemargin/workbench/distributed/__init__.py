"""Read, encode and score rows on the workers of a Dask cluster."""
