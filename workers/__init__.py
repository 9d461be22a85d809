"""Claims builds from the API and supervises the child processes that carry them out."""
