"""What all protocols share: the service that they call, its limits, its errors and its metrics."""
