"""The output layers and their training losses."""
