"""Data sets: format readers, labels, splits, anchors and synthetic images."""
