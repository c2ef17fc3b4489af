"""Writing a checkpoint anew. It comes after the engine, since a model may write its own samples."""
