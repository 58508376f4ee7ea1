"""What a winner holds for: the device, the arguments and their layouts, and the fingerprint of the code."""
