"""Cases that are declared in Python files: any GPU code that Python can call."""
