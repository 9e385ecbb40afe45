"""Remove filters from a trained project, giving a smaller stock cfg."""
