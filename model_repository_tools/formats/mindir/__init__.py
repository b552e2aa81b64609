"""MindIR files, which only a servable can declare."""
