"""YAML and expressions, checked into a Spec."""
