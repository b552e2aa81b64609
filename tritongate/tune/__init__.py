"""`tritongate tune`: search.py has the method, and server.py, load.py and workload.py make one measurement."""
