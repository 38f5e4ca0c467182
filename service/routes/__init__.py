"""The routes, one file a subject. They parse, call and return."""
