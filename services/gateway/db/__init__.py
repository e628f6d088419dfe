"""The SQL database: its schema, its migrations, and the threads that call it."""
