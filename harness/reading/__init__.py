"""From tables, folders and videos as people keep them to checked frames and their pixels.

What was understood is printed. Doubts are warnings, and mistakes are InputError or OSError.
"""
