"""What each kind of op does to rows, in terms of no framework. planning/coupling.py explains the method."""
