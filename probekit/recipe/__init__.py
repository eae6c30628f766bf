"""From a recipe file to its cells."""
