"""conv2d, which conv2d.py declares."""
