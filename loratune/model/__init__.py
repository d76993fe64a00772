"""transformers' own model classes as empty skeletons, with frozen matrices, adapters and fused ops put in."""
