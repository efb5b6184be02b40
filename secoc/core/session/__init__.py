"""The key protocol on the buses: a node's membership, the key service, and the reader of a recording."""
