"""Measuring on a GPU: verification, timing, peers, tuning and workers."""
