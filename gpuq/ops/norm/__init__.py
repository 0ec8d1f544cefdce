"""Group, instance and layer norm."""
