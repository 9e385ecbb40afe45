"""The stages around the network, a batch at a time: preprocess, decode and NMS."""
