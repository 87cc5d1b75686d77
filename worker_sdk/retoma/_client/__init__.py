"""`Client` and `Run`: starting runs, and talking to them."""
