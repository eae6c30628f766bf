"""The viewer of generated texts: its data, its template, its styles and its scripts."""
