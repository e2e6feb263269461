"""Where steps come from: installed packages, a user's files, and recipes."""
