"""The `torch.compile` backend. Its modules import torch, and `kimectl.torch` is its public face.

| module | job |
| --- | --- |
| `entry` | takes a graph from Dynamo, and decides whether any of it may run in plans |
| `tracing`, `attention` | turn it into a graph of ATen ops that writes to no tensor |
| `judging`, `partition` | find the ops that a spec can do, and replace each run of them by a `Segment` |
| `segment` | finds or builds the plan for a call's sizes |
| `building`, `calls`, `frozen` | import and build a plan, call it, and refit it if it holds parameters |
"""
