"""Unlearning methods: DDPO, backpropagation and UCE."""
