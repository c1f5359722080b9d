"""WebDataset tars that other tools wrote, indexed where they lie."""
