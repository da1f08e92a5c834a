"""Running a plan on a GPU: the driver, memory, binding, graphs and array interop."""
