"""The places where records are kept, one module for each. `base` has their contract; `urls` opens one."""
