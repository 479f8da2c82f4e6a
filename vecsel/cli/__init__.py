"""The `vecsel` command."""
