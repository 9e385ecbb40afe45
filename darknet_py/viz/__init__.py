"""Visualization: boxes on an image, image grids and network diagrams."""
