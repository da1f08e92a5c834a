"""Compiling CUDA and PTX, through NVRTC and nvJitLink."""
