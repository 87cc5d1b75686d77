"""Values as they travel and are stored: typed JSON that comes back as it was sent."""
