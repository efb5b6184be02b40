"""The planner's figures for people: on a terminal and as a page."""
