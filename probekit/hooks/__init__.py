"""The hook manager. Whatever it does to a model, it undoes. It knows no model or adapter."""
