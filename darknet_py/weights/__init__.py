"""Darknet's .weights files, and checkpoints of PyTorch ports."""
