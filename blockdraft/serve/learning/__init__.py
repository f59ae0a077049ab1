"""`serve --learn`: served answers become a run folder, whose draft trains in idle time."""
