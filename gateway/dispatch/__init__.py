"""From a call to Triton and back: catalog, admission, checks, merging and splitting."""
