"""What the names of columns, files and folders mean, in any kind of data set."""
