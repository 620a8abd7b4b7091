"""The types of a record's fields, and the helpers that several families share."""
