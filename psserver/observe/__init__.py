"""How a job is going, in the forms that people and their tools read. Nothing here changes a job."""
