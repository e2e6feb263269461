"""An MLflow server's artifact proxy, and the signed URLs with which it lets a client go straight to its storage."""
