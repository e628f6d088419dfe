"""The admin routes under vLLM's, SGLang's and FastDeploy's names, for their trainers."""
