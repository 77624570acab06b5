"""Pictures, sounds and videos as callers give them, to the model's inputs. Nothing is fetched."""
