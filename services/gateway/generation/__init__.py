"""One generation request, whichever API it came by: its sampling, submission and output."""
