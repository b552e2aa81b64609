"""The `servable` backend: runs the methods of a MindSpore Serving servable, without MindSpore.

`loading` imports the user's servable_config.py against our `register` API, which yields a `Definition`. The build
does that once, to learn the methods and to bind each declared model to a Triton model. Each worker inside Triton
does it again, and a `Worker` then takes rows through the stages.
"""
