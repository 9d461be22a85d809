"""What a user can ask for, how they may spell it, and which targets can honour it."""
