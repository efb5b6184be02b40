"""What makes a station live: its thread, its queues, its links and its files."""
