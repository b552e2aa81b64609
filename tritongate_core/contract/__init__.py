"""Everything that the gateway, the build and the backends must agree on, written once.

All of it is a released format, and these modules specify it. The backends import it inside Triton, so it needs nothing
but NumPy.
"""
