"""Compiling and tuning on a Dask cluster."""
