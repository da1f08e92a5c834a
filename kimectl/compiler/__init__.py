"""NVRTC and nvJitLink, their headers, the disk cache and resource reports."""
