"""What each function computes: its shape rule, its cost and its NumPy reference."""
