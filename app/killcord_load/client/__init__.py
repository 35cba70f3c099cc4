"""A frugal client. Transport, dialect and timing are separate files, so that each can gain siblings."""
