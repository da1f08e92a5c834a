"""Compile and tuning jobs on a Dask cluster."""
