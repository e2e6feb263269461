"""Model families. Each joins the catalogue through an entry point, as a user's package does."""
