"""What the tests share: datasets, models, scripts, and ways to start processes."""
