"""reduce, which reduce.py declares."""
