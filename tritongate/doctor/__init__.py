"""The checks of `tritongate doctor`. Each returns what it found, or raises UserError with the cause and the remedy."""
