"""The statistics that compare the images of a new site with those of the sources."""
