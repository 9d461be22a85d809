"""Questions across builds."""
