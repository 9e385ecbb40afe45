"""Assignment of images to the train, valid and test splits."""
