"""`compare`: train several configurations on many seeds, and report statistics and plots."""
