"""What the tests drive the daemon with. Standard library only, so that it also runs in a guest."""
