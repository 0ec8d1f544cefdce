"""Finds each layer's fastest configuration by measuring, and saves it for the launcher."""
