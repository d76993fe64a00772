"""The hot loop's ops. Each has a plain torch reference beside it, and none knows of transformers."""
