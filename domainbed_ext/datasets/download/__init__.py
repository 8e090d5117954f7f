"""Downloads the benchmarks and puts their files in place."""
