"""Training as configured by the cfg. The entry point is `train.train`."""
