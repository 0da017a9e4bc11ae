"""A store as files. fsspec finds `filesystem` by its entry point, so nobody has to import it."""
