"""Proves from a graph that a call's rows do not affect each other. coupling.py explains the method.

The modules here describe what each kind of op does to rows, in terms of no framework. Each format has a folder with its
tracer, and with the rules that say which kind each of its ops is.
"""
