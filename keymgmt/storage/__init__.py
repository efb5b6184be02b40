"""Key stores on disk, and the commands that fill them."""
