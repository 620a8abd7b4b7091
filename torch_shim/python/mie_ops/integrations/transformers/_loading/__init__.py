"""`load`: weights stay as their files store them, and their products run on `linear` and `experts`."""
