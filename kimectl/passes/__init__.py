"""The passes from a spec's graph to one whose definitions are launches. `pipeline.py` lists them."""
