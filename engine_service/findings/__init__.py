"""What a report means: the cause of a failure, and what deserves attention in a build."""
