"""Generate a C node: the library in `secoc/c`, with the tables of one node."""
