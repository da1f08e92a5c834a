"""Compile, tune, verify and profile GPU kernels, and run the resulting plans."""

__version__ = "0.1.0"
