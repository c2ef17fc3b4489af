"""What encoders are used for: embedding, filling masks, classifying and answering."""
