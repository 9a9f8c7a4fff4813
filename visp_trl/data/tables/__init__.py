"""Read users' tables, in any format, into rows whose cells are as they were typed."""
