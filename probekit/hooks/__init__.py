"""The only code that attaches to a model. Whatever it does, it undoes."""
