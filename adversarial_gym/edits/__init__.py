"""ASA, the search for natural edits that fool an image classifier, from photos to results."""
