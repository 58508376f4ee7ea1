"""matmul, which matmul.py declares."""
