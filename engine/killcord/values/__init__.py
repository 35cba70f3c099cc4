"""What the other folders pass to each other. It knows no model, thread or clock."""
