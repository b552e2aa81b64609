"""Stand-ins for the MindSpore Serving and MindSpore modules that a servable_config.py imports."""
