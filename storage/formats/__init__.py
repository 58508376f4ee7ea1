"""The files that veritune reads and writes, one module for each format. `files` and `cells` serve all."""
