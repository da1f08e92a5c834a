"""Compiled code as people read it: a cubin's kernels, their instructions, and how two versions differ."""
