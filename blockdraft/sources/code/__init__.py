"""Source code and its history to the requests that a coding assistant gets."""
