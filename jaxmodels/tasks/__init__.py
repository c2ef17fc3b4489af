"""One pass over each text: embedding, classifying, reranking, scoring and answering."""
