"""Whole models: padded batches and texts in, the outputs of transformers out."""
