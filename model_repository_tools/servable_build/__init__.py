"""Builds MindSpore Serving servables."""
