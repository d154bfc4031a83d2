"""From the image parts of a chat to the tiles that a vision tower takes."""
