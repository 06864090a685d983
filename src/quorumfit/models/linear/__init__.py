"""What regression and classification share: models that are linear in numbers and levels."""
