"""The code that runs inside Triton: Python-based `tensorflow`, `onnxruntime`, `mindir` and `servable` backends.

This package is copied into Triton's backend directory under another name, on hosts that may not have
Tritongate installed. So it uses relative imports only, and needs nothing but NumPy and the framework.
"""
