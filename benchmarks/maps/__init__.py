"""Zero-shot generalization from small grid maps to larger ones."""
