"""The worker processes, which do all that is slow or may crash. They know nothing of grammars."""
