"""Where profiles come from: the built-in Azure sizes, our YAML, NHC files, and a good node."""
