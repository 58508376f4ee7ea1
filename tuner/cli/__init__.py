"""The command line, with one module for each group of commands. Nothing else in the package prints."""
