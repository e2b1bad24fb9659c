"""Output for people to read: tables, plots, visualizations and HTML reports."""
