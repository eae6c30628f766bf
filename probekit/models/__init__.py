"""`wrap`, and the adapters that hold everything in which kinds of model differ."""
