"""What every layer stands on. Nothing here knows of models, recipes or results."""
