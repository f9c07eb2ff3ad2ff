"""All that leans on Lightning's insides, with one file for each concern."""
