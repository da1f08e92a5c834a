"""Tensors in files: reading, writing, converting and quantising them."""
