"""Files on web servers, and behind signed URLs."""
