"""`Worker`: running workflows and activities for a server."""
