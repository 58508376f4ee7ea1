"""Files that other tools write or read."""
