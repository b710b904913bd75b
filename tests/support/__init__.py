"""What the tests share: generated models, references and ways to run the product."""
