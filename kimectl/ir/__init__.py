"""The graph that a spec becomes, and that every pass rewrites."""
