"""Analysis of a run on unlabelled images: audit and image selection. See docs/audit.md."""
