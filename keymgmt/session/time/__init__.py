"""A bus's time: who keeps it, how a node comes to trust it, and when it rests."""
