"""Extensions that can be combined with any method."""
