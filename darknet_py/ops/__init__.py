"""Operations on boxes and images that need no model."""
