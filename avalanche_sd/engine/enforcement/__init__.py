"""Applies constraints to optimizer steps, independently of the method that produced them."""
