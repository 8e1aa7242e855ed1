"""Files in, a `Model` out. `load.load_model` is the way in."""
