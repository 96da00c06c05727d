"""Models and adapters in object storage: S3, servers that speak its protocol, and Google Cloud Storage."""
