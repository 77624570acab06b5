"""Token masks for the cursor's positions: the walk, the backend's part, the guard, closing."""
