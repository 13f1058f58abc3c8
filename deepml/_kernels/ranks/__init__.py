"""Areas and curves of ranked scores."""
