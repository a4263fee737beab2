"""What users bring from other libraries: TRL's configuration, callbacks, loaded objects, the Hub and loggers."""
