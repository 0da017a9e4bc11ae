"""The `stoker` command. Each command parses, calls and prints; the logic lives below."""
