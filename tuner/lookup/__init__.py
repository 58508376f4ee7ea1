"""From a call to its config: the scope, the caches and the callable kernel."""
