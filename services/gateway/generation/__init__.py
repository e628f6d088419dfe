"""One generation request, whichever API it came by: its admission, output and response."""
