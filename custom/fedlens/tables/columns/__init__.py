"""The sites' agreement on their columns: types, categories and scale."""
