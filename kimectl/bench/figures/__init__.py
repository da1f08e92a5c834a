"""All the published figures, from one run that keeps the GPU and the cores busy together."""
