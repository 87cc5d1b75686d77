"""What workers and servers tell each other of their own abilities."""

# The revision of the worker protocol that this release speaks. That of 0.1.0 is zero.
PROTOCOL = 1

# The origin of a call through a stub, which stands for whichever function has its name.
STUB = "?"
