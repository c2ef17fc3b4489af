"""Mistral Small 3.1 and later, and Ministral 3: a Mistral with Pixtral's vision tower."""
