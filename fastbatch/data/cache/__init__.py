"""Items kept in memory that workers and ranks share."""
