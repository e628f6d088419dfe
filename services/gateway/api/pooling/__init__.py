"""POST /v1/embeddings and POST /classify, the routes of a model that pools."""
