"""Child processes that run under time and memory limits and never outlive their parent."""
