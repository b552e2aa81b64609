"""Everything that the gateway, the build and the backends must agree on, written once.

All of it is a released format, which docs/reference/repository.md and docs/reference/servables.md specify. The backends
import it inside Triton, so it needs nothing but NumPy.
"""
