"""Loading and augmentation of training batches."""
