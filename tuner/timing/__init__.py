"""The GPU's clock, the wall clock, and what their readings allow one to conclude."""
