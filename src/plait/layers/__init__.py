"""The parts that models are made of. They hold weights and do arithmetic only through ops."""
