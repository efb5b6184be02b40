"""Where new keys come from."""
