"""The middle of the importers of traced models: one graph, its passes, and its text as a spec.

A front end builds a `Traced` from the functions of `views`, `maths` and `images`, asks `known` for the values
that shape arithmetic needs, and hands the graph to `writer.write_spec`.
"""
