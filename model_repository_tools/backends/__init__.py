"""The code that runs inside Triton: a Python-based backend for each model format, and one for servables.

`install` copies this package into Triton's backend directory under another name, with `tritongate_core` beside it, on
hosts that may not have Tritongate installed. So it imports its own modules by relative name, and needs nothing but
NumPy and the framework. `triton_model` is where Triton calls in.
"""
