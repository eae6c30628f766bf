"""Cache swap and the self-clustering criteria."""
