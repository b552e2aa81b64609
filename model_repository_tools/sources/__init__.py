"""From what a user names (a folder, an archive, a URL, a settings file) to services and their exports."""
