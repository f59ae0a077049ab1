"""Files and folders to raw records, whatever their format, compression and encoding."""
