"""Help for people who write recipes and plugins."""
