"""Tables, from their cells to a model's features. Only this package imports pyarrow, which takes time."""
