"""The backend protocol, the registry, and the helper process that native code runs in."""
