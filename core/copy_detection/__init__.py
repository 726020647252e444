"""Copy detection: retrieval, alignment and verification of reference images."""
