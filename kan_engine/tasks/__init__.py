"""Each task's model search, selection and report."""
