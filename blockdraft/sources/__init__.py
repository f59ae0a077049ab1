"""Users' files and repositories, read into conversations. Nothing here needs torch."""
