"""The backend for rows that stay on Dask's workers."""
