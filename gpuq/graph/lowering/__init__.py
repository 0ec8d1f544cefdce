"""Rewrites that make a graph fast on a GPU and keep every bit. They run whenever a model is built."""
