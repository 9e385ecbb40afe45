"""Create a training project from a labeled dataset, and validate datasets."""
