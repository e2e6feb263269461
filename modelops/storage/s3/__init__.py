"""Objects on S3. The only importer of boto3."""
