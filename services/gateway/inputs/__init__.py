"""What a request asks for: the JSON bodies, the sampling options, and the Job that they become."""
