"""From a spec to a plan, here or on a cluster."""
