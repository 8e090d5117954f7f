"""The versions of the stored formats, and how older runs and DomainBed's become today's."""
