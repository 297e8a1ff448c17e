"""A folder that goes on the PYTHONPATH of users' programs, so it holds nothing else that they could import."""
