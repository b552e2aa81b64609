"""The bodies of PAI-EAS requests and replies."""
