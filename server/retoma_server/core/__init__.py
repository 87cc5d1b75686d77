"""The rules. A run, a command and the time go in; changes and effects come out. No I/O."""
