"""The commands, their options, and all that they print. Each command's function returns its exit status."""
