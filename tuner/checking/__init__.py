"""Whether one run of a config was right: its inputs, the guards around it, and the comparison."""
