"""What a rank does: it loads its model, and runs the steps that it is sent."""
