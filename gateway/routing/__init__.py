"""What crosses between buses. Nothing here does I/O."""
