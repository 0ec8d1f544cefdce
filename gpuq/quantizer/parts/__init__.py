"""Quantizes the largest parts of a model that cannot be traced whole."""
