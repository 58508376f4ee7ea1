"""The walk through live objects by which a `Reading` finds conditions. Each kind of value has a module."""
