"""Real servers, workers and Postgres under seeded faults, checked against an outside ledger."""
