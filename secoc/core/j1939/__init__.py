"""What a station does on a J1939 bus beyond its messages' own ids."""
