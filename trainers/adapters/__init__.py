"""Gives the trainers one interface to our models and to those of transformers."""
