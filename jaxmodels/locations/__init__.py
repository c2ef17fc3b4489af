"""Where files are: on a disk, or in a bucket. Every path that a user gives goes through here."""
