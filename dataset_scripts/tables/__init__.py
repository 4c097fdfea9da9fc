"""Files of any kind as text and as tables: cells, headers, and what people call their columns."""
