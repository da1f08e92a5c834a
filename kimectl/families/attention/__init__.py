"""The families that compute `attention`, with the kernels of kernels/attention/."""
