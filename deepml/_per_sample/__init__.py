"""Each family of metrics as a report needs it: rows to keep, and a score under any weights."""
