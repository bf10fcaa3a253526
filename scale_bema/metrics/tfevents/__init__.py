"""TensorBoard event files: reading, merging and writing them."""
