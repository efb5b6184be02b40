"""Read what a vehicle of format 1 has recorded. docs/protocol-1.md has the bytes."""
