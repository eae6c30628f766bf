"""General interventions, probes, analyses, data sets and models."""
