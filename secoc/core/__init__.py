"""One node's protocol. Frames and time go in, and frames and events come out; nothing here does I/O."""
