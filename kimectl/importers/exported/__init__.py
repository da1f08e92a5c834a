"""PyTorch's graphs of ATen ops, as traced models. Its modules import torch.

`program` reads what `torch.export` gives. `graphs` reads a plain FX graph, and says which of its nodes a spec
cannot do. The `aten_*` modules fill the table of ops.
"""
