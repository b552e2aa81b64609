"""The `servable` backend: runs the methods of a MindSpore Serving servable, without MindSpore.

`loading` imports the user's servable_config.py against the imitations in `mindspore_api`, which record a `Definition`.
The build does that once, to bind each declared model to a Triton model (`binding`). Each worker, which is one instance
of the servable's Triton model, does it again in `servable_model`. `pipeline` then takes the rows of each batch through
the stages, which are `functions` and `models`. Elsewhere in this package, "instance" has MindSpore Serving's meaning:
one set of inputs to a method.
"""
