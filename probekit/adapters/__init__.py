"""How each kind of model is called, and where its parts lie."""
