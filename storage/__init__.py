"""Records, how the winner is worked out from them, and the stores that hold them. Never imports torch."""
