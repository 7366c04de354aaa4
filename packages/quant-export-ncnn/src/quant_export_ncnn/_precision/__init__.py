"""The planner, which gives each layer with weights its form, and what it goes by."""
