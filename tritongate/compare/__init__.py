"""Sends the same requests to two sides, OLD and NEW, and finds how their answers differ. Prints nothing."""
