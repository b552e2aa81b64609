"""What the gateway, the build and the command line share. It starts no server and imports no framework."""
